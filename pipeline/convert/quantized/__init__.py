"""Quantised checkpoints: their configs, their codes, and the graphs that keep those."""
