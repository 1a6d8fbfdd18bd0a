"""The cache on disk: plans, kernels, timings and the results of the checks at load."""
