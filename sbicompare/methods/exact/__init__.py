"""Methods that use the likelihood, or an unbiased estimate of it."""
