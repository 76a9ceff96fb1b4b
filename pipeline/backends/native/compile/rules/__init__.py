"""A rule turns one ONNX operator into operations of a plan. `operators.py` lists them."""
