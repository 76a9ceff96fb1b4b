"""Where an actor lives: in this process, on Ray, or in a Serve deployment."""
