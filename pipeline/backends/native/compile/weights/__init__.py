"""A plan's weights: their names, their number formats, and the adapters that change them."""
