"""From text and pictures to token ids and tensors, and from token ids back to text."""
