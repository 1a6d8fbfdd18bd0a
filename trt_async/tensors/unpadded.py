"""The layouts in which requests run once their engine has stopped joining and padding."""

from dataclasses import replace
from typing import cast
from weakref import WeakValueDictionary

from msgspec import structs

from trt_async.models.signature import Signature
from trt_async.scheduling.work import Group, Request
from trt_async.tensors.call import Call
from trt_async.tensors.layout import Layout, find_profile
from trt_async.tensors.padding import Padding, resized, with_rows


class UnpaddedLayouts:
    """It has no lock of its own. Equal shapes get the same layout while anything refers to it."""

    def __init__(self, signature: Signature, lengths: Padding | None) -> None:
        self._signature = signature
        self._lengths = lengths
        self._layouts: WeakValueDictionary[object, Layout] = WeakValueDictionary()

    def of(self, request: Request, rows: int) -> Layout:
        """Spare rows remain only if the model's ranges do not allow so few as these."""
        usual, form = cast(Layout, request.group.bucket_for(rows)), cast(Call, request).form
        extents = dict(usual.extents)
        if self._lengths:
            for name in self._lengths.fill:
                extents[name] = resized(extents[name], self._lengths.axis, form.length)
        choices = [(extents, usual.rows if usual.batched else 0)]
        if usual.batched:
            choices.insert(0, (with_rows(extents, usual.joined, rows), rows))
        fitting = (each for each in choices if find_profile(self._signature, each[0]) is not None)
        extents, rows = next(fitting, choices[0])
        if not form.padding and extents == usual.extents:  # It may have graphs already.
            return usual
        if (layout := self._layouts.get(key := (rows, *extents.values()))) is None:
            layout = self._layouts[key] = Layout(self._signature, extents, rows, usual.joined)
            layout.group = Group((layout,), layout.rows)
        return layout


def without_padding(call: Call) -> Call:
    """A stand-in that shares the call's tensors and outputs, for a job in such a layout.

    The call itself must not change, since another part of it may still be in a padded batch.
    """
    return structs.replace(call, form=replace(call.form, padding=0))
