"""Other packages, each run in its own Python environment."""
