"""Estimates how much of its unfinished messages a connection has sent. No I/O.

To gRPC's handler, a stream that is idle and one that has stalled in mid-message look the same. The
kernel counts the bytes that a connection has received, and those that no whole message explains
belong to unfinished ones. The estimate errs low, so that an idle stream is never taken for stalled.
"""

HEADERS = 16 << 10  # The most that gRPC accepts for one call.
EVERYTHING = 1 << 62  # For a call that ended unread, since gRPC discards any amount unseen.

_FRAMING = 64  # Bytes around each message, besides a share of its size.
_FRAMING_SHARE = 1 / 512  # A frame's header takes 9 bytes in 16 KiB.
_PINGS = 256  # Bytes that an idle client may send between two samples.
_LEAST = 64 << 10  # HTTP/2's first window. Less than this is not worth counting.


class Inflow:
    def __init__(self) -> None:
        self.quiet = 0  # Samples since anything was explained.
        self._received = 0  # The kernel's count at the last sample.
        self._explained = 0  # Since the last sample.
        self._unexplained = 0

    @property
    def unfinished(self) -> int:
        return self._unexplained if self._unexplained >= _LEAST else 0

    def explain(self, size: int) -> None:
        """Account for a whole message, or for bytes that gRPC has discarded."""
        self._explained += size + int(size * _FRAMING_SHARE) + _FRAMING

    def sample(self, received: int) -> None:
        new, self._received = max(received - self._received, 0), received
        if self._explained:
            # Older bytes are forgiven, or errors would add up on a connection that lives long.
            self._unexplained = min(max(self._unexplained + new - self._explained, 0), new)
            self._explained = self.quiet = 0
        else:
            self.quiet += 1
            if new > _PINGS or self.unfinished:
                self._unexplained += new
