"""Priors, data layouts, posteriors and the protocols that join them. Imports no other package of sbicompare."""
