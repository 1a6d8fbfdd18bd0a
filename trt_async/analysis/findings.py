"""Findings as people should meet them: like ones together, and the worst and largest first."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from trt_async.gates.results import Finding, Verdict, format_bytes
from trt_async.gates.run import MAX_FINDINGS


class Group(NamedTuple):
    """Findings of one check, about memory from one place. ``first`` is the largest."""

    first: Finding
    others: int
    size: int  # Of them all.
    is_whole: bool  # No more of its check were found than are listed.

    @property
    def sentence(self) -> str:
        """The message, without what ``facts`` says."""
        return self.first.message.replace(f" ({self.first.place})", "")

    @property
    def facts(self) -> dict[str, str]:
        it = self.first
        size, request = it.size and format_bytes(it.size), it.request
        facts = {"Size": size, "Engine": it.engine, "Phase": it.phase, "Origin": it.origin}
        return {name: str(value) for name, value in (facts | {"Request": request}).items() if value}

    @property
    def rest(self) -> str:
        in_all = f", which makes {format_bytes(self.size)}" if self.size else ""
        count = f"{'is' if self.others == 1 else 'are'} {'at least ' * (not self.is_whole)}"
        return f"There {count}{self.others:,} more like it{in_all}." if self.others else ""


def grouped(findings: Iterable[Finding]) -> list[Group]:
    alike: dict[tuple[object, ...], list[Finding]] = {}
    listed = Counter[object]()
    for it in findings:
        listed[it.run, it.gate, it.check, it.verdict] += 1
        # With nothing to say where it is from, only its words can show that two are alike.
        where = (it.engine, it.phase, it.origin) if it.size else it.message
        alike.setdefault((it.run, it.gate, it.check, it.verdict, where), []).append(it)
    groups = [
        Group(
            max(each, key=lambda it: it.size),
            len(each) - 1,
            sum(it.size for it in each),
            listed[key[:-1]] < MAX_FINDINGS,
        )
        for key, each in alike.items()
    ]
    return sorted(groups, key=lambda group: (list(Verdict).index(group.first.verdict), -group.size))
