"""Each format as a `Table`."""
