"""Simulators and particle filters: model files, state-space models and plain functions."""
