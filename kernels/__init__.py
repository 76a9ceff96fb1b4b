"""The plan's operations on each target, and the capture of a step."""
