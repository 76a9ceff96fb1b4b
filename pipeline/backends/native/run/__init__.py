"""A plan behind each of the two seams."""
