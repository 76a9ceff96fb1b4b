"""What vLLM adds to OpenAI's API."""
