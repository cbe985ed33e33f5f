"""Arrays, their precision, and statistics of weighted draws and chains."""
