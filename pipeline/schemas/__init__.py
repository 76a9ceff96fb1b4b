"""JSON schemas: a grammar for all that one can enforce, and a check of the answer for the rest."""
