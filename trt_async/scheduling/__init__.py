"""Decides what runs where and when, and does nothing itself.

There is no thread, clock, CUDA or event loop here. ``Scheduler`` is told what has happened and
when, and returns actions for its caller to perform. Start reading at ``scheduler.py``.
"""
