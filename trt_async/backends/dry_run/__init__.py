"""Real results from ONNX Runtime on the CPU, with the callbacks that TensorRT would make."""
