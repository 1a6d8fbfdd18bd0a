"""What a model's import finds, in an instance and in the processes that multiprocessing spawns."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("trt_async_python_backend.utils")
