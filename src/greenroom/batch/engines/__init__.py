"""Taking rows through a model, in this process or on Ray Data."""
