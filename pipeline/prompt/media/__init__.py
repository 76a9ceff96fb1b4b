"""Opening pictures and sounds, and giving them their place in a prompt."""
