"""Whole models: a language model, what some add to it, and its package with encoders."""
