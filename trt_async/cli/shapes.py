from trt_async.backends.shape_flags import ShapeFlags, onnx_inputs

__all__ = ["ShapeFlags", "onnx_inputs"]
