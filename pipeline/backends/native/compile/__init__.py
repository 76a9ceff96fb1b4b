"""From ONNX graphs to a plan."""
