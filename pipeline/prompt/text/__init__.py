"""Templates, and the way between text and token ids."""
