"""What all of a server's ensembles need of it."""

from collections.abc import Awaitable, Callable, Sequence

from trt_async.errors import Error, Unavailable
from trt_async.runtime.harness import Harness
from trt_async.serving.interface import Answer, Inference
from trt_async.serving.models.catalog import Catalog
from trt_async.serving.models.ensembles.turns import Turns
from trt_async.serving.models.rollouts import Rollouts
from trt_async.serving.models.spec import Step
from trt_async.serving.models.version import Version


class Members:
    """``infer`` runs a request on a version that has been chosen for it."""

    def __init__(
        self,
        catalog: Catalog,
        rollouts: Rollouts,
        harnesses: Sequence[Harness],
        infer: Callable[[Inference, Version], Awaitable[Answer]],
    ) -> None:
        self.catalog = catalog
        self.infer = infer
        self.turns = Turns()  # They are shared, so that a sequence keeps its order over a reload.
        self._rollouts = rollouts
        self._harnesses = harnesses
        self.placed = [0] * len(harnesses)  # The requests in progress that are tied to each.

    def find(self, step: Step) -> Version:
        try:
            return self.catalog.find(step.model, step.version)
        except Error:
            which = f"version {step.version} of that model" if step.version else "that model"
            failure = self._rollouts.failures.get(step.model)
            reason = f": {failure.reason}" if failure else ""
            raise Unavailable(f"{step} cannot run, as {which} is not loaded{reason}") from None

    def least_busy_device(self) -> int:
        placed, harnesses = self.placed, self._harnesses
        return min(range(len(placed)), key=lambda i: (not harnesses[i].healthy, placed[i]))

    def end_sequence(self, steps: Sequence[Step], sequence_id: int | str) -> None:
        """End it in each of these steps' members, and in their members."""
        for step in steps:
            request = Inference(step.model, step.version, {}, sequence_id=sequence_id)
            self.catalog.end_sequence(request)
            for version in self.catalog.versions(step.model):
                self.end_sequence(version.spec.steps, sequence_id)
