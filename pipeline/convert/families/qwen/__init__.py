"""Qwen2 to Qwen3.5, with and without vision."""
