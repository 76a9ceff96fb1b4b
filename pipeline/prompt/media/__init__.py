"""Opening pictures, sounds and videos, and giving them their place in a prompt."""
