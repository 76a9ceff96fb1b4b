"""Encoders' layers, and what comes before and after them."""
