"""Scores for posteriors. They take tensors and callables, never a task or a method."""
