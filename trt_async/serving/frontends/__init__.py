"""Front ends: the processes that parse HTTP and gRPC for the one process that has the GPU.

The engine's process runs a ``supervisor``, which has a ``link`` to each front end. A front end runs
the ``transports`` over a ``proxy``, which sends its calls down that link as ``messages``.
"""
