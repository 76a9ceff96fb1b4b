"""Experts' weights, and the kinds of experts that only some families have."""
