"""One decoder over several devices: what its layers need, where to cut, and running the parts."""
