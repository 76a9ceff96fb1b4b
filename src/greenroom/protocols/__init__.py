"""The request and response formats of other services' APIs."""
