"""What the tests share: tiny models, and references that use none of greenroom."""
