"""Samplers that run on a batch of posteriors at once.

Points are in the prior's unbounded space, with shape [batch, particles, dimension].
"""
