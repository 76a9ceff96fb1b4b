"""Drafts: guesses at the next tokens, kept only where they equal the model's own draws."""
