"""Tensors as callers have them: their layouts, joining and splitting on the host, and DLPack."""
