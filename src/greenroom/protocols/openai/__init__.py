"""OpenAI's request and response formats, for the service and for batch files."""
