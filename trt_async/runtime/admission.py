"""From the caller's arguments to a call that is known to be good. It runs on their thread."""

import functools
from collections.abc import Collection, Mapping
from math import inf
from numbers import Integral, Real
from time import perf_counter
from typing import Any

import numpy as np

from trt_async._arguments import listed
from trt_async.errors import InvalidInput, InvalidType
from trt_async.events import Shape
from trt_async.execution.device import Device
from trt_async.recording.context_vars import bound_context
from trt_async.tensors.call import Call, Writers
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.forms import Form, Forms
from trt_async.tensors.inputs import values_of, wrong_names
from trt_async.tensors.layout import Placement

_REMEMBERED_FORMS = 4096


class Admission:
    """Validates a request's arguments before it is queued."""

    def __init__(self, device: Device, forms: Forms, *, splittable: bool = True) -> None:
        self._device = device
        self._signature = forms.signature
        self._specs = list(forms.signature.inputs.values())
        self.forms = forms
        self._has_settings = bool(forms.settings)
        self._splittable = splittable
        self._convert, self._in_place = device.importer.convert, device.importer.in_place
        self._placement = functools.lru_cache(64)(self._new_placement)  # Equal ones are identical.
        self._known: dict[object, Form] = {}

    def admit(
        self,
        number: int,
        inputs: Mapping[str, Any],
        outputs: Collection[str] | None = None,
        device_outputs: bool | Collection[str] = False,
        priority: int = 0,
        timeout: float | None = None,
        whole: bool = False,
    ) -> Call:
        specs, tensors = self._specs, []
        if outputs is not None:
            outputs = listed("outputs", outputs, str)
        if type(device_outputs) is not bool:
            device_outputs = _device_outputs(device_outputs)
        key: list[Any] = [outputs, device_outputs, whole]
        on_device = any_view = False
        try:
            if len(inputs) != len(specs):
                raise KeyError
            for spec in specs:
                tensor = inputs[spec.name]
                if type(tensor) is not np.ndarray or tensor.dtype is not spec.dtype:
                    tensor = self._convert(spec, tensor)
                    on_device |= type(tensor) is Borrowed
                    any_view = True
                elif (base := tensor.base) is not None:  # An array's own memory is never pinned.
                    any_view |= type(base) is not np.ndarray or base.base is not None
                if spec.is_shape_tensor:
                    key.append(values_of(spec, tensor))
                else:
                    tensors.append(tensor)
                    key.append(tensor.shape)
        except (KeyError, TypeError, IndexError) as error:
            if isinstance(error, InvalidType):
                raise
            raise wrong_names(self._signature, inputs) from None
        form = self._known.get(tuple(key)) or self._form(*key)

        now = perf_counter()
        call = Call(
            number,
            self.forms.group_by_settings(form, tensors) if self._has_settings else form.group,
            form.rows,
            form.nbytes,
            priority if type(priority) is int else _priority(priority),
            now,
            inf if timeout is None else now + _timeout(timeout),
            tensors=tensors,
            form=form,
            pageable=True,
            context=bound_context(),
        )
        if any_view:  # Only a view can be of pinned memory.
            tensors[:] = [self._in_place(t) if type(t) is np.ndarray else t for t in tensors]
            call.pageable = Borrowed not in map(type, tensors)
        if on_device:
            call.producers = self._device.producers(number, tensors)
        if device_outputs and form.rows > form.group.capacity:
            call.writers = Writers()
        return call

    def _form(
        self,
        outputs: tuple[str, ...] | None,
        device_outputs: bool | tuple[str, ...],
        whole: bool,
        *extents: Shape,
    ) -> Form:
        shapes = dict(zip(self._signature.inputs, extents, strict=True))
        form = self.forms.of(shapes, self._placement(outputs, device_outputs), whole=whole)
        if form.rows > form.group.capacity and not self._splittable:
            raise InvalidInput(
                f"this request has {form.rows} rows, and a batch holds {form.group.capacity}. It "
                "cannot be split, because the model needs a row of the full length in every part."
            )
        if len(self._known) >= _REMEMBERED_FORMS:
            self._known.clear()
        self._known[outputs, device_outputs, whole, *extents] = form
        return form

    def _new_placement(
        self,
        outputs: tuple[str, ...] | None,
        device_outputs: bool | tuple[str, ...],
    ) -> Placement:
        names = list(self._signature.outputs)
        if unknown := [name for name in outputs or () if name not in names]:
            raise InvalidInput(f"outputs names {unknown[:16]}, but the outputs are {names}")
        wanted = [name for name in names if outputs is None or name in outputs]
        if isinstance(device_outputs, bool):
            device_outputs = tuple(wanted) if device_outputs else ()
        if unknown := [name for name in device_outputs if name not in wanted]:
            raise InvalidInput(
                f"device_outputs names {unknown[:16]}, but the outputs asked for are {wanted}"
            )
        return {name: name in device_outputs for name in wanted}


def _priority(given: object) -> int:
    if not isinstance(given, Integral) or isinstance(given, bool):
        raise InvalidType(f"priority is a whole number, and lower goes first, got {given!r}")
    return int(given)


def _timeout(given: object) -> float:
    if type(given) is not float and (not isinstance(given, Real) or isinstance(given, bool)):
        raise InvalidType(f"timeout is a number of seconds, or None, got {given!r}")
    seconds = float(given)
    if not seconds >= 0:
        raise InvalidInput(f"timeout must be at least 0, got {given!r}")
    return seconds


def _device_outputs(given: Any) -> bool | tuple[str, ...]:
    if given is None or isinstance(given, Integral | np.bool_):
        return bool(given)
    return listed("device_outputs", given, str)
