"""The benchmark of the server. ``__main__`` says how to run it."""
