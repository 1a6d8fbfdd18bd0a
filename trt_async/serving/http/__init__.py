"""The Open Inference Protocol over HTTP.

``routes.Service`` answers an ``Exchange``, of which there are two kinds: the server's own
connections make one, and ``asgi`` makes the other.
"""
