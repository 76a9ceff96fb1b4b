"""What all targets do to weights: rounding them to blocks, packing them, and caching the result."""
