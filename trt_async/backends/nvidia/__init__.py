"""Real TensorRT, on a real GPU."""
