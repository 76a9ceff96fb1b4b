"""From a model's name to a package on disk."""
