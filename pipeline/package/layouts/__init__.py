"""A reader for each layout that exporters write, and what the readers share."""
