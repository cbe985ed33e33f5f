"""Back ends, each generated from the intermediate representation."""
