"""The answers gate: whether the audit has found that joining or padding changed an answer."""

from trt_async.events import Audited, Mismatched
from trt_async.gates.results import Place, Result
from trt_async.gates.run import Handlers, Run

_CAUSES = {
    "neighbours": "the other rows of its batch",
    "padding": "its padding",
    "size": "the size of its batch",
}


def describe_mismatch(event: Mismatched, engine: str) -> str:
    if event.difference is None:
        size = "to or from a value that is not finite"
    elif event.tolerance:
        size = f"by {event.difference:.3g} where {event.tolerance:.3g} is allowed"
    else:
        size = f"by {event.difference:.3g}"
    return f"output {event.output!r} of {engine} changed with {_CAUSES[event.cause]}, {size}"


class AnswersGate:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._requests = 0

    def handlers(self) -> Handlers:
        return {Audited: self._audited, Mismatched: self._mismatched}

    def result(self) -> Result:
        count = self._requests
        notes = [f"{count:,} {'request was' if count == 1 else 'requests were'} audited"]
        return self._run.conclude("answers", notes=notes if count else (), used=count > 0)

    def _audited(self, event: Audited) -> None:
        self._requests += event.requests

    def _mismatched(self, event: Mismatched) -> None:
        engine = self._run.names[event.engine]
        place = Place(engine=engine, request=event.request)
        message = describe_mismatch(event, engine)
        self._run.find("answers", "mismatch", message, event.seq, place=place)
