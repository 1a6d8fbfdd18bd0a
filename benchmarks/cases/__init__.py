"""The cases of ``benchmarks.inference``. A file has ``CASES``, and their targets in ``ROWS``.

A case is given a harness with a log and one without. It prepares, yields, and then yields one round
of figures at each turn. Latencies are in microseconds, unless their names say otherwise.
"""
