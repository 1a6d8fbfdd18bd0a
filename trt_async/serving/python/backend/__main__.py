"""An instance is started as ``python FOLDER``, so that the rest of trt_async is never imported."""

import importlib.util
import os
import sys

if __name__ == "__main__":
    folder, name = sys.path.pop(0), "trt_async_python_backend"
    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))
    assert spec is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{name}.runner").main(*map(int, sys.argv[1:]))
