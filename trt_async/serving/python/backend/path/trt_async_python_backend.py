"""The package above this folder, under a name that does not import the rest of trt_async."""

import os

__path__ = [os.path.dirname(os.path.dirname(__file__))]
