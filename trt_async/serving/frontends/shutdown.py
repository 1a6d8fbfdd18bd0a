"""The two steps in which a server stops, and the signals that ask for them."""

import asyncio
import signal
from collections.abc import Callable
from functools import partial


class Shutdown:
    def __init__(self) -> None:
        self.draining = asyncio.Event()
        self.at_once = asyncio.Event()  # If this is set, so is the other.

    def stop(self, at_once: bool) -> None:
        self.draining.set()
        if at_once:
            self.at_once.set()

    def on_signal(self, number: int) -> None:
        """A second Ctrl-C cuts the drain short."""
        self.stop(at_once=self.draining.is_set() and number == signal.SIGINT)


def on_signals(stop: Callable[[int], None]) -> None:
    loop = asyncio.get_running_loop()
    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):  # The last is Ctrl-Break, on Windows.
        if number := getattr(signal, name, None):
            try:
                loop.add_signal_handler(number, stop, number)
            except NotImplementedError:  # The loops of Windows have none.
                signal.signal(number, partial(_relay, loop, stop))


def _relay(
    loop: asyncio.AbstractEventLoop, stop: Callable[[int], None], number: int, frame: object
) -> None:
    if not loop.is_closed():
        loop.call_soon_threadsafe(stop, number)
