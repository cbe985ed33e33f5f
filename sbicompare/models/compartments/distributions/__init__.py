"""The observation distributions of model files: one module each, and one line in `registry`."""
