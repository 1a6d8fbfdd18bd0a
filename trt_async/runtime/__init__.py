"""The harness, its engines and their lanes: the same code on both backends."""
