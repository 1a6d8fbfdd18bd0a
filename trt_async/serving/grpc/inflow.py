"""Estimates how much of its unfinished messages a connection has sent. No I/O.

To gRPC's handler, a stream that is idle and one that has stalled in mid-message look the same. The
kernel counts the bytes that a connection has received, and those that no whole message explains
belong to unfinished ones. Where it cannot tell, the estimate errs low, to spare idle streams.
"""

_HEADERS = 16 << 10  # The most that gRPC accepts for one call.
_FRAMING = 64  # Bytes around each message, besides a share of its size.
_FRAMING_SHARE = 1 / 512  # A frame's header takes 9 bytes in 16 KiB.
_NOISE = 256  # Bytes that an idle client may send between two samples.
_KEEPALIVE = 17  # Bytes a second, for a client that pings so often.
_LEAST = 64 << 10  # HTTP/2's first window. Less than this is not worth counting.
_MOST_HIDDEN = 256 << 10  # What the allowances for earlier calls may hide of a new stream.


class Inflow:
    def __init__(self) -> None:
        self.stalled = 0  # Samples for which something was unfinished, and nothing was finished.
        self.moving = False  # Whether the last sample found more than an idle client sends.
        self.received = 0  # The kernel's count at the last sample.
        self._explained = 0  # Since the last sample.
        self._unexplained = 0
        self._discarding = False
        self._discarded = False  # Since the last sample.

    @property
    def unfinished(self) -> int:
        return self._unexplained if self._unexplained >= _LEAST else 0

    @property
    def outdated(self) -> bool:
        """Whether the allowances for earlier calls could hide a message that begins now."""
        return self._discarded or self._explained > _MOST_HIDDEN

    def on_call(self) -> None:
        self.on_message(_HEADERS)

    def on_message(self, size: int) -> None:
        self._explained += size + int(size * _FRAMING_SHARE) + _FRAMING
        self._discarding = False

    def on_discard(self) -> None:
        """A call has ended unread. What it sent may go on arriving until something newer does."""
        self._discarding = self._discarded = True

    def sample(self, received: int, seconds: float) -> None:
        """Take the kernel's count, ``seconds`` after the last one."""
        new, self.received = max(received - self.received, 0), received
        self.moving = new > _NOISE
        self.stalled = self.stalled + 1 if self.unfinished and not self._explained else 0
        if self._discarded:
            self._unexplained = self.stalled = 0
        elif self._explained:
            # Older bytes are forgiven, or errors would add up on a connection that lives long.
            left = self._unexplained + new - self._explained - int(seconds * _KEEPALIVE)
            self._unexplained = min(max(left, 0), new)
        elif self.moving or self.unfinished:
            self._unexplained += new
        self._explained, self._discarded = 0, self._discarding
