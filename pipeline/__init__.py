"""Model packages, prompts, the two seams with their back ends, and the decode loop. No Ray."""
