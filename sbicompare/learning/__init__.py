"""Features, encoders, regression and the training loop, shared by methods and diagnostics."""
