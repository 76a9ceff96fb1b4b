"""The back end that lowers a graph to a plan for our own kernels."""
