"""The back end that runs any graph that ONNX Runtime runs."""

import os

# ONNX Runtime reads this as it loads, and its API switch can come after the first event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
