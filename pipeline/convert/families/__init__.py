"""The families of checkpoints that convert."""
