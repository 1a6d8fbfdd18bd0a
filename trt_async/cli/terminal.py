"""The consoles, the exit codes, and how users' text is kept from being anything but text."""

from rich.console import Console
from rich.text import Text

from trt_async.gates import Verdict

UNUSABLE = 2
EXIT_CODES = {Verdict.PASSED: 0, Verdict.FAILED: 1, Verdict.INCONCLUSIVE: 3}

console = Console(highlight=False)
errors = Console(highlight=False, stderr=True)


def plain(value: object, style: str = "", *, lines: bool = False) -> Text:
    """No markup, and no control character: a tensor's name must not move the cursor."""
    shown = (
        c if c.isprintable() or (lines and c == "\n") else c.encode("unicode_escape").decode()
        for c in str(value)
    )
    return Text("".join(shown), style)
