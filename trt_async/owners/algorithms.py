"""The owner behind ``IAlgorithmSelector``, and what stands in for it on the other lines."""

from collections.abc import Callable, Sequence
from typing import Any

from trt_async.errors import InvalidInput
from trt_async.events import AlgorithmSeen, AlgorithmsOffered, Interface, TensorLayout
from trt_async.owners.base import Owner, callback
from trt_async.owners.journal import Journal, scrub

#: Gets copies of one layer's candidates, and returns the positions of those to keep.
AlgorithmHandler = Callable[[Sequence[AlgorithmSeen]], Sequence[int]]


class SelectorOwner(Owner):
    """TensorRT lends its algorithm objects for one callback, so only copies leave here."""

    interface = Interface.ALGORITHM_SELECTOR

    def __init__(
        self, journal: Journal, engine: int = 0, handler: AlgorithmHandler | None = None
    ) -> None:
        super().__init__(journal)
        self._engine = engine
        self._handler = handler

    @callback(fallback=())  # An empty answer leaves the choice to TensorRT.
    def select_algorithms(self, context: Any, choices: Sequence[Any]) -> Sequence[int]:
        kept = list(range(len(choices)))
        if self._handler is not None and choices:
            answer = list(self._handler([self._copy(context, choice) for choice in choices]))
            # The binding copies the answer into an array of len(choices), and does not check.
            if not answer or not set(answer) <= set(kept):
                raise InvalidInput(
                    f"a selector must keep some of the positions 0 to {len(choices) - 1} "
                    f"for layer {context.name!r}, got {answer}"
                )
            kept = list(dict.fromkeys(map(int, answer)))
        self.journal.emit(
            AlgorithmsOffered(self.id, self._engine, scrub(context.name), len(choices), len(kept))
        )
        return kept

    @callback(fallback=None)
    def report_algorithms(self, contexts: Sequence[Any], choices: Sequence[Any]) -> None:
        for context, choice in zip(contexts, choices, strict=True):
            self.journal.emit(self._copy(context, choice))

    def _copy(self, context: Any, choice: Any) -> AlgorithmSeen:
        tensors = range(context.num_inputs + context.num_outputs)
        infos = [choice.get_algorithm_io_info(index) for index in tensors]
        variant = choice.algorithm_variant
        return AlgorithmSeen(
            self.id,
            self._engine,
            scrub(context.name),
            context.num_inputs,
            context.num_outputs,
            shapes=tuple(tuple(map(tuple, context.get_shape(index))) for index in tensors),
            layouts=None if None in infos else tuple(map(_layout, infos)),
            implementation=None if variant is None else str(variant.implementation),
            tactic=None if variant is None else str(variant.tactic),
            timing_ms=choice.timing_msec,
            workspace=choice.workspace_size,
        )


def _layout(info: Any) -> TensorLayout:
    strides = tuple(info.strides)
    return TensorLayout(
        info.dtype.name, "", strides, info.vectorized_dim, info.components_per_element
    )


def inspected(engine: int, layer: dict[str, Any]) -> AlgorithmSeen:
    """A snapshot from one layer of the engine inspector's JSON."""
    name = scrub(layer["Name"])
    if "Outputs" not in layer:  # The plan was built to keep layer names only.
        return AlgorithmSeen(0, engine, name)
    inputs, outputs = layer.get("Inputs", []), layer["Outputs"]
    tensors = [*inputs, *outputs]
    return AlgorithmSeen(
        0,
        engine,
        name,
        len(inputs),
        len(outputs),
        shapes=tuple((tuple(tensor.get("Dimensions", ())),) for tensor in tensors),
        layouts=tuple(
            TensorLayout(
                tensor.get("Datatype", ""), tensor.get("Format", tensor.get("Format/Datatype", ""))
            )
            for tensor in tensors
        ),
        implementation=layer.get("LayerType"),
        tactic=layer.get("TacticName") or layer.get("TacticValue"),
    )
