"""The blocks that hold what sequences have seen."""
