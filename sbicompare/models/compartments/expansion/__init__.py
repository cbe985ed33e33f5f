"""Expansion of groups: from a parsed `ModelFile` to the intermediate representation and the priors."""
