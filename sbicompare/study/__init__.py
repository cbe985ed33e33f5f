"""Tasks, methods and diagnostics, composed."""
