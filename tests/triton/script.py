"""One script of client calls, right and wrong. They run in this order, on one server.

Each returns what a client saw, as plain data, less what differs from run to run.
"""

from tests.triton import calls, decoupled_calls, ensemble_calls, python_calls, strings_calls

PARTS = (calls, python_calls, strings_calls, ensemble_calls, decoupled_calls)
CALLS = {name: call for part in PARTS for name, call in part.CALLS.items()}
