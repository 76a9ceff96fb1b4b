"""Measuring a model, and what this machine could do at best."""
