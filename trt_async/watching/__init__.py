"""Records programs that make their own TensorRT objects."""

from trt_async.watching.watcher import Watcher, watch

__all__ = ["Watcher", "watch"]
