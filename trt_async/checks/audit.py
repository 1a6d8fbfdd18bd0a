"""Shows, for one batch of real requests, that joining and padding leave their answers alone.

The batch is run as it is about to be, and then in other ways:

1. in the same layout, a few requests at a time, each in its own place among other neighbours;
2. at another length, which the load has compiled, if the batch has padding;
3. in a graph of another number of rows.

A request whose answers are further apart than the tolerance is a suspect (``suspects.py``).
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_async.checks.samples import Arrays, is_float
from trt_async.checks.suspects import Gap, Judge, Way
from trt_async.errors import InferenceError, InvalidInput, OutOfMemory
from trt_async.models.signature import Signature
from trt_async.tensors.layout import Layout, find_profile
from trt_async.tensors.padding import LengthBuckets, Padding, resized
from trt_async.tensors.settings import row_inputs

Cause = Literal["neighbours", "padding", "size"]

_MOST_SUSPECTS = 4  # For each cause. A detector's sorted boxes have a tie in nearly every request.
#: Of inputs and shapes that nobody has sent.
_REFUSALS = (InferenceError, InvalidInput, OutOfMemory, MemoryError)


class Member(NamedTuple):
    """One request's rows of a batch, or else copies of a row that are only there as neighbours."""

    request: int | None
    rows: int
    inputs: Arrays


#: Runs members as one batch, and gives the outputs of each that is a request.
Runner = Callable[[Layout, Sequence[Member]], list[Arrays]]


class Mismatch(NamedTuple):
    request: int
    output: str
    cause: Cause
    gap: Gap


@dataclass
class Tally:
    requests: set[int | None] = field(default_factory=set)  # Those that have been compared.
    comparisons: int = 0
    excused: int = 0  # Suspects that came to nothing.
    share: float = 0.0  # Of its tolerance, that the largest finite difference had.


class _Answer(NamedTuple):
    """What one member got in one run."""

    layout: Layout
    members: Sequence[Member]
    place: int
    outputs: Arrays


_Pairs = Iterator[tuple[_Answer, _Answer]]  # The more trustworthy of the two comes first.


class BatchAudit:
    """``graphs`` are the layouts that have one. Each cause gets at most about ``runs`` runs.

    ``keep`` copies an array to where it is cheapest to run many times.
    """

    def __init__(
        self,
        run: Runner,
        keep: Callable[[NDArray[Any]], NDArray[Any]],
        judge: Judge,
        lengths: Padding | None,
        layout: Layout,
        graphs: Collection[Layout],
        runs: int,
    ) -> None:
        self.tally = Tally()
        self._run = run
        self._keep = keep
        self._judge = judge
        self._lengths = lengths
        self._layout = layout
        self._runs = runs
        self._alike = [other for other in graphs if self._kind(other) == self._kind(layout)]
        self._own = [name for name in layout.shapes if name in layout.joined or not layout.batched]

    def mismatch(self, members: Sequence[Member]) -> Mismatch | None:
        """An error from the batch as it stands is the batch's own, and so is raised."""
        served = self._answers(self._layout, members)
        ways: dict[Cause, _Pairs] = {
            "neighbours": self._other_neighbours(served),
            "padding": self._other_padding(served),
            "size": self._other_size(served),
        }
        for cause, pairs in ways.items():
            with contextlib.suppress(*_REFUSALS), np.errstate(all="ignore"):
                if found := self._compare(cause, pairs):
                    return found
        return None

    def _compare(self, cause: Cause, pairs: _Pairs) -> Mismatch | None:
        tally, chances = self.tally, _MOST_SUSPECTS
        for expected, found in pairs:
            member = found.members[found.place]
            gaps = self._judge.gaps(expected.outputs, found.outputs).values()
            is_suspect = any(gap.places.any() for gap in gaps)
            if is_suspect and not chances:
                continue
            tally.requests.add(member.request)
            tally.comparisons += 1
            if is_suspect:
                ways = self._way(expected), self._way(found)
                answers = expected.outputs, found.outputs
                if wrong := self._judge.confirm(member.inputs, self._own, ways, answers):
                    return Mismatch(member.request or 0, wrong[0], cause, wrong[1])
                tally.excused += 1
                chances -= 1
            tally.share = max([tally.share, *(g.share for g in gaps if np.isfinite(g.share))])
        return None

    def _answers(self, layout: Layout, members: Sequence[Member]) -> list[_Answer]:
        return [_Answer(layout, members, *each) for each in enumerate(self._run(layout, members))]

    def _way(self, answer: _Answer) -> Way:
        def run(inputs: Arrays) -> Arrays:
            members = list(answer.members)
            members[answer.place] = members[answer.place]._replace(inputs=inputs)
            return self._run(answer.layout, members)[answer.place]

        return run

    # The other ways to run a batch

    def _other_neighbours(self, served: list[_Answer]) -> _Pairs:
        members = served[0].members
        spare = self._layout.rows - sum(member.rows for member in members)
        for chosen in _small_sets(len(members), self._runs) if spare or members[1:] else []:
            first = members[min(chosen)].inputs
            row = first | {name: self._keep(_halved(first[name][:1])) for name in self._own}
            mixed, places, gap = list[Member](), {}, 0
            for index, member in enumerate(members):
                if index in chosen:
                    mixed += [Member(None, gap, row), member] if gap else [member]
                    places[index], gap = len(mixed) - 1, 0
                else:
                    gap += member.rows
            mixed += [Member(None, gap + spare, row)] if gap + spare else []
            answers = self._answers(self._layout, mixed)
            yield from ((answers[place], served[index]) for index, place in places.items())

    def _other_padding(self, served: list[_Answer]) -> _Pairs:
        size, members = self._length(self._layout), served[0].members
        padded = [each for each in served if self._length(members[each.place]) < size]
        if not (padded and self._lengths):
            return
        members = [members[each.place] for each in padded]
        rows = sum(member.rows for member in members)
        may_cut = self._lengths.fill.keys() >= set(self._own)
        least = 1 if may_cut else max(map(self._length, members))
        for layouts in (self._alike, self._at_each_length(self._lengths)):
            others = [o for o in layouts if o.rows >= rows and self._length(o) >= least]
            if longer := [other for other in others if self._length(other) > size]:
                other = min(longer, key=lambda each: (self._length(each), each.rows))
                yield from zip(self._answers(other, members), padded, strict=True)
                return
            if shorter := [other for other in others if self._length(other) < size]:
                other = max(shorter, key=lambda each: (self._length(each), -each.rows))
                yield from self._in_pieces(members, self._lengths, other)
                return

    def _at_each_length(self, lengths: Padding) -> Iterator[Layout]:
        """For a batch that has no graph of another length."""
        layout, signature = self._layout, self._layout.signature
        for size in (*lengths.sizes, *further_lengths(signature, lengths, batched=layout.batched)):
            own = {name: resized(layout.extents[name], lengths.axis, size) for name in lengths.fill}
            if find_profile(signature, extents := layout.extents | own) is not None:
                other = Layout(signature, extents, layout.batched * layout.rows, layout.joined)
                other.group = layout.group
                yield other

    def _in_pieces(self, members: list[Member], lengths: Padding, shorter: Layout) -> _Pairs:
        """Nothing is longer than the last bucket. But a piece of each request can be run with that
        padding, and with less or none."""
        axis, fill, size = lengths.axis, lengths.fill, self._length(shorter)
        for start in range(0, max(map(self._length, members)), size)[: self._runs]:
            pieces = []
            for member in members:
                length = self._length(member)
                places = np.arange(length)[max(min(start, length - size), 0) :][:size]
                cut = {name: member.inputs[name].take(places, axis) for name in fill}
                pieces.append(member._replace(inputs=member.inputs | cut))
            yield from zip(
                self._answers(shorter, pieces), self._answers(self._layout, pieces), strict=True
            )

    def _other_size(self, served: list[_Answer]) -> _Pairs:
        layout, members = self._layout, served[0].members
        most = max(member.rows for member in members)
        others = [o for o in self._alike if o.group is layout.group and o is not layout]
        smaller = [other for other in others if most <= other.rows < layout.rows]
        larger = [other for other in others if other.rows > layout.rows]
        if not (smaller or larger):
            return
        other = max(smaller, key=_rows) if smaller else min(larger, key=_rows)
        step = other.rows // most if smaller else len(members)
        for start in range(0, len(members), step)[: self._runs]:
            answers = self._answers(other, members[start : start + step])
            yield from zip(answers, served[start : start + step], strict=True)

    def _length(self, of: Layout | Member) -> int:
        if self._lengths is None:
            return 0
        name = next(iter(self._lengths.fill))
        shape = of.shapes[name] if isinstance(of, Layout) else of.inputs[name].shape
        return int(shape[self._lengths.axis])

    def _kind(self, layout: Layout) -> object:
        """What is left of a layout, without its rows and its length."""
        extents = {n: s[n in layout.joined :] for n, s in layout.extents.items()}
        if lengths := self._lengths:
            for name in lengths.fill:
                extents[name] = resized(extents[name], lengths.axis - (name in layout.joined), 0)
        return layout.batched, extents


def further_lengths(
    signature: Signature, lengths: LengthBuckets | Padding, *, batched: bool
) -> set[int]:
    """What the last bucket is compared with, if the one before it will not do.

    A request cannot be cut into pieces if it has an input that is not padded, since that may hold
    an index or a length. But every padded request fits in one position less.
    """
    *others, last = lengths.sizes
    own = row_inputs(signature.inputs, signature.profiles) if batched else signature.inputs
    if not lengths.fill.keys() >= set(own):
        return {last - 1} - {0, *others}
    least = min(max(r[name][0][lengths.axis] for name in lengths.fill) for r in signature.profiles)
    return set() if others else {max(last // 2, least)} - {0, last}


def _rows(layout: Layout) -> int:
    return layout.rows


def _small_sets(count: int, most: int) -> list[set[int]]:
    """Share out the places of a batch among at most so many runs.

    A request that shares its run may have kept the very neighbour that harms it. So if they cannot
    all have a run of their own, half of the runs still have only one request.
    """
    if count <= most:
        return [{place} for place in range(count)]
    places, single = np.random.default_rng().permutation(count).tolist(), most // 2
    shared = [set(places[start :: most - single]) for start in range(single, most)]
    return [{place} for place in places[:single]] + shared


def _halved(x: NDArray[Any]) -> NDArray[Any]:
    """Other values that the model is all but sure to take. A mask of integers stays as it is."""
    if x.dtype == np.float16:
        return _halves().take(x.view(np.uint16))
    if is_float(x):
        return np.asarray(x * 0.5, x.dtype)
    return x if x.dtype == bool else np.where(x > 1, x // 2, x)


@cache
def _halves() -> NDArray[np.float16]:
    """NumPy computes fp16 in software. To halve an image takes six times as long as to look up."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16) / np.float16(2)
