"""Splits a finding into a sentence and labelled facts about the memory that it names.

A gate describes memory inside its message, as a list with no labels. That list holds users' text
and cannot be split safely, so the facts come from the allocation's own event. A finding whose
allocation is not known keeps its message whole.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from trt_async.analysis.measures import clip
from trt_async.events import Allocated
from trt_async.gates.results import Finding, format_bytes

# The matches are greedy, because a name may hold any text and the gates' own words follow it.
_ALLOCATION = re.compile(r"allocation (\d+) \([\d,]+ bytes.*\)", re.DOTALL)
_GROWTH = re.compile(r"memory from (.*) (grows by .*)", re.DOTALL)


class Block(NamedTuple):
    """An allocation, with the names of its engine, of its series in the chart and of its origin."""

    event: Allocated
    engine: str
    series: str
    origin: str


def allocation_in(finding: Finding) -> int | None:
    """The allocation that a finding describes, if it describes one."""
    found = _ALLOCATION.search(finding.message) if finding.gate == "ledger" else None
    return int(found[1]) if found and len(found[1]) < 20 else None


def label(
    finding: Finding, cited: Mapping[int, Block], origins: Mapping[str, Block]
) -> tuple[str, dict[str, str]]:
    """``cited`` has blocks by their allocation, and ``origins`` has one block of each origin."""
    allocation = allocation_in(finding)
    if allocation is not None and (block := cited.get(allocation)):
        facts = {"Size": format_bytes(block.event.size), **_source(block)}
        if block.event.request:
            facts["Request"] = str(block.event.request)
        return _ALLOCATION.sub(r"allocation \1", finding.message), facts
    growth = _GROWTH.fullmatch(finding.message) if finding.gate == "growth" else None
    if growth and (block := origins.get(clip(growth[1]))):
        return f"memory {growth[2]}", _source(block)
    return finding.message, {}


def _source(block: Block) -> dict[str, str]:
    engine = block.engine if block.event.engine else ""
    facts = {"Engine": engine, "Phase": block.event.phase, "Origin": block.event.origin}
    return {name: value for name, value in facts.items() if value}
