"""Priors, and their maps to an unbounded space."""
