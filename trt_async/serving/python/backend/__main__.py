"""An instance is started as ``python FOLDER``, so that the rest of trt_async is never imported."""

import importlib
import os
import sys

if __name__ == "__main__":
    sys.path[0] = os.path.join(sys.path[0], "path")
    importlib.import_module("trt_async_python_backend.runner").main(*map(int, sys.argv[1:]))
