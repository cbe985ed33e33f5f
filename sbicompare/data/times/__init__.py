"""The times of a table's rows."""
