"""The live record of a run: the bridge from any thread, the gates, the file and subscribers."""
