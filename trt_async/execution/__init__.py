"""Does what the scheduler asks, and decides nothing: the device, its replicas and their lanes."""
