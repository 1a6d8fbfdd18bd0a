"""The Open Inference Protocol over HTTP, as an ASGI app."""
