"""Inference methods. They see only what `core.method` gives them."""
