"""The HTTP service: OpenAI's API and a web page, on Ray Serve."""
