"""The actors, the driver that routes between them, and their wire format."""
