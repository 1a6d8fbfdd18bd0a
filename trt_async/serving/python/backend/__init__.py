"""What runs in an instance's process, beside the model's own code.

That process may be of another Python environment, from 3.10 up, whose packages are the model's to
choose. So this package imports only NumPy, the standard library and, by relative names, itself.
The engine's process shares ``messages``, ``channel`` and ``blocks`` with it.
"""
