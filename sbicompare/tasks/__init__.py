"""Tasks: the built-in ones, and the reading of users' models and data."""
