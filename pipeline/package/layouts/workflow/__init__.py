"""onnx-genai's `pipeline.workflow`, in which a package spells out its own decode loop."""
