"""Compartment models: `parser` -> `expansion` of groups -> `ir` -> `backends`, wrapped by `model`."""
