"""Judges a benchmark's figures against its targets, and prints the table."""

import math
import operator
import statistics
from collections.abc import Callable
from dataclasses import dataclass

SAME = "the same"
NEAR = "near"  # For a latency: 1.5 times that on asyncio, or 1.5 times its bound if that is less.

_RELATIONS = {"<=": operator.le, ">=": operator.ge}


@dataclass(frozen=True)
class Row:
    """A row with no relation is only shown."""

    label: str
    derive: Callable | str  # A function of the figures, or the name of one.
    relation: str | None = None
    bound: float | None = None
    trio: float | str | None = SAME  # The bound on trio, if it has one.

    def values(self, figures):
        """Its value on each loop on which its cases were run."""
        derive = operator.itemgetter(self.derive) if isinstance(self.derive, str) else self.derive
        found = {}
        for loop, of_loop in figures.items():
            try:
                found[loop] = derive(of_loop)
            except KeyError:
                continue
            except ZeroDivisionError:
                found[loop] = math.nan
        return found

    def verdict(self, values):
        bounds = {"asyncio": self.bound, "trio": self.bound if self.trio == SAME else self.trio}
        if self.trio == NEAR:
            bounds["trio"] = 1.5 * min(self.bound, values.get("asyncio", self.bound))
        return "; ".join(
            f"{loop} {self.relation} {number(bounds[loop])} "
            + ("met" if _RELATIONS[self.relation](value, bounds[loop]) else "MISSED")
            for loop, value in values.items()
            if bounds[loop] is not None
        )


def ratio(above, below):
    return lambda figures: figures[above] / figures[below]


def show(seen, rows):
    """``seen`` has, for each loop, each figure's value in every round. Their medians count."""
    figures = {
        loop: {k: statistics.median(v) for k, v in of.items()} for loop, of in sorted(seen.items())
    }
    plain = {key: Row(key, key) for of in figures.values() for key in of}.values()
    for title, table in (("Figure", plain), ("Target", rows)):
        print(f"\n{title:50}" + "".join(f"{loop:>12}" for loop in figures))
        for row in table:
            if values := row.values(figures):
                cells = (number(values[loop]) if loop in values else "" for loop in figures)
                line = "".join(f" {cell:>11}" for cell in cells)
                print(f"{row.label:50}{line}   {row.verdict(values)}".rstrip())


def number(value):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
