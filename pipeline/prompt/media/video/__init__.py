"""Videos: which frames a file has, and decoding the few that a model sees."""
