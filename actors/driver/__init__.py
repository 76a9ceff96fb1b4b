"""The driver: a request's way through the components, with failover. It needs no Ray."""
