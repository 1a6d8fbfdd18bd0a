"""Finds the plugin libraries in ``LD_PRELOAD``, which is how Triton's users often load them."""

import ctypes
import os
import re
from contextlib import suppress

#: A plugin library has one of these, or links to TensorRT, which has the last.
_SYMBOLS = ("getCreators", "getPluginCreators", "getPluginRegistry")


def preloaded_plugins() -> list[str]:
    """It looks only at libraries that are in the process already, and loads none."""
    found = []
    for path in re.findall(r"[^: ]+", os.environ.get("LD_PRELOAD", "")):
        with suppress(OSError, AttributeError):  # Windows has no RTLD_NOLOAD.
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            if any(hasattr(library, symbol) for symbol in _SYMBOLS):
                found.append(path)
    return found
