"""The program that ``conversion`` runs in a child process, and what the two agree on.

ONNX Runtime's converter retypes the graph and says where the casts go. It never sees a weight,
so the size of a model does not matter to it, and a weight is rounded once, from fp32.
"""

from enum import IntEnum

# The files in the folder that the child is given.
MODEL = "model.onnx"
WEIGHTS = "model.weights"
COMPLAINT = "stderr.txt"  # Its last line says why the child failed.


class Exit(IntEnum):
    DONE = 0
    REFUSED = 10
    NO_PACKAGE = 11
    CANNOT_WRITE = 12
    UNCHANGED = 13  # The file is in that precision already, so no copy was written.
