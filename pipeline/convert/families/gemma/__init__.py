"""Gemma 3, 3n and 4."""
