"""How each diagnostic's record appears in the results: its columns of results.csv and its notes."""
