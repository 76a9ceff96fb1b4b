"""What a model thinks before it answers: telling them apart, and constraining only the answer."""
