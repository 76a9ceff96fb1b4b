"""Recordings, as a player plays them and a model hears them."""
