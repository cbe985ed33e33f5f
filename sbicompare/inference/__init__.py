"""Runs methods and diagnostics on tasks."""
