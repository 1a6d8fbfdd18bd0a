"""Stored logs: verdicts, summaries, reports and comparisons."""
