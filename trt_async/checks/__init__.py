"""The checks at load, which run a model to show that batching and padding are safe for it."""
