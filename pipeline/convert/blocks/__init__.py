"""The records that a family describes its model with, and the writers of their graphs."""
