"""The built-in tasks, with their model files and data."""
