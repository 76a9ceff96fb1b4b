"""Checking a back end against plain ONNX Runtime."""
