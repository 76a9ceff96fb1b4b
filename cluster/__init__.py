"""Where things run: starting or joining Ray, and placing the actors."""
