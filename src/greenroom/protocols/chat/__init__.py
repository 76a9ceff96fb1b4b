"""A chat in no protocol's format: the one request, and the one stream of events that answers it."""
