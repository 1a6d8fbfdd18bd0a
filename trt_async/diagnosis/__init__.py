"""What ``trt-async doctor`` runs: a survey of the machine, and a probe of each callback path."""
