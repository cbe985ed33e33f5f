"""Density estimators and their inputs."""
