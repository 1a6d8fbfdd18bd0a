"""An ensemble as a servable. It orders no requests and forms no batches: its members do that.

It is bound to the versions of its members that are being served, and is checked against them again
after any change to those. A request keeps the binding that it began with, and holds its versions.
"""

from collections import Counter
from collections.abc import Awaitable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any

from trt_async.errors import Error, InvalidModel, Unavailable
from trt_async.runtime.engine import EngineStatistics
from trt_async.serving.interface import Inference
from trt_async.serving.models.adapter import Arrays
from trt_async.serving.models.declared import Declared
from trt_async.serving.models.ensembles.admission import Admission, Room
from trt_async.serving.models.ensembles.fit import Outline, check_fit, check_nesting
from trt_async.serving.models.ensembles.members import Members
from trt_async.serving.models.ensembles.plan import Member, Plan, Stage, plan_for, read_on_host
from trt_async.serving.models.ensembles.run import Run
from trt_async.serving.models.spec import ModelSpec, Step
from trt_async.serving.models.version import Version

_REMEMBERED_PLANS = 256


@dataclass
class _Binding:
    members: dict[Step, Member]
    held: frozenset[Version]  # With the members of its members.
    takes_sequences: bool
    device_inputs: frozenset[str]
    labels: dict[str, tuple[str, ...]] | None  # If they have changed since the ensemble loaded.
    default_priority: int  # The least urgent of its members' default levels.
    plans: dict[object, Plan] = field(default_factory=dict)
    chains: "dict[Plan, Chain | None]" = field(default_factory=dict)


class Ensemble(Declared):
    """Its methods are described by ``Servable``. Its ``spec`` says whether it is decoupled."""

    max_sequences = 0

    def __init__(self, spec: ModelSpec, members: Members) -> None:
        super().__init__(spec)
        catalog = members.catalog

        def members_of(name: str) -> list[str]:
            specs = [spec] if name == spec.name else [v.spec for v in catalog.versions(name)]
            return [step.model for each in specs for step in each.steps]

        check_nesting(spec.name, members_of)
        versions = {step: members.find(step) for step in spec.steps}
        decoupled = check_fit(spec, {step: Outline.of(v.info) for step, v in versions.items()})
        config = {**spec.config, "model_transaction_policy": {"decoupled": decoupled}}
        self._own_labels = spec.labels
        self.spec = replace(spec, decoupled=decoupled, config=config, labels=self._labels(versions))
        self.closed = False
        self._members = members
        self._binding: _Binding | None = self._bind()
        most = spec.max_inflight_requests
        self._limits = {s: Room(most) for s in spec.steps if most}
        self._admission = Admission()
        self._ended = Counter[str]()
        self._seconds = 0.0  # Of the requests that were answered.
        self._running = 0
        catalog.on_change.append(self._unbind)

    @property
    def problem(self) -> str:
        """Why it is not ready, or nothing if it is."""
        try:
            members = self._bound().members
        except Error as error:
            return str(error)
        unready = [step for step, member in members.items() if not member.version.ready]
        return f"{unready[0]} cannot run, as that model is not ready" if unready else ""

    @property
    def fits(self) -> bool:
        """Whether its members are all being served, with the tensors that it needs."""
        try:
            self._bound()
        except Error:
            return False
        return True

    @property
    def ready(self) -> bool:
        return not (self.closed or self.problem)

    def _unbind(self) -> None:
        self._binding = None

    def _bound(self) -> _Binding:
        if self._binding is None:
            try:
                self._binding = self._bind()
            except InvalidModel as error:
                raise Unavailable(f"a member has changed, and no longer fits: {error}") from error
        return self._binding

    def _bind(self) -> _Binding:
        spec = self.spec
        versions = {step: self._members.find(step) for step in spec.steps}
        if check_fit(spec, {s: Outline.of(v.info) for s, v in versions.items()}) != spec.decoupled:
            raise InvalidModel(
                f"the ensemble would {'cease to be' if spec.decoupled else 'become'} decoupled. "
                "Load it again."
            )
        members = {step: self._member(step, version) for step, version in versions.items()}
        on_host_anyway = read_on_host(members).union(self.signature.outputs)
        nested = [each._bound().held for each in map(ensemble_of, versions.values()) if each]
        held = frozenset(versions.values()).union(*nested)
        return _Binding(
            members,
            held,
            any(member.takes_sequences for member in members.values()),
            frozenset(self.signature.inputs) - on_host_anyway,
            None if (labels := self._labels(versions)) == spec.labels else labels,
            max(1, *[version.spec.default_priority for version in held]),
        )

    def _labels(self, versions: Mapping[Step, Version]) -> dict[str, tuple[str, ...]]:
        """An output with no labels of its own has those of the member that gives it."""
        labels = {}
        for step, version in versions.items():
            inner = ensemble_of(version)
            newer = inner._binding.labels if inner and inner._binding else None
            for output, names in (version.info.labels if newer is None else newer).items():
                if (tensor := step.outputs.get(output)) in self.signature.outputs:
                    labels[tensor] = names
        return {**labels, **self._own_labels}

    def _member(self, step: Step, version: Version) -> Member:
        if inner := ensemble_of(version):
            try:
                binding = inner._bound()
            except Error as error:
                raise Unavailable(f"{step} cannot run: {error}") from error
            outputs = frozenset(step.outputs)
            return Member(version, binding.takes_sequences, binding.device_inputs, outputs, binding)
        takes_sequences, on_device = version.sequences is not None, frozenset[str]()
        # An engine with open axes may be yet to be built. A sequence chooses its own device.
        if version.engines and not (takes_sequences and len(version.engines) > 1):
            kept = {state.output for state in version.spec.host_states}
            on_device = version.engines[0].on_device - kept
            if version.spec.generation:  # The host reads its positions, and each step's outputs.
                on_device &= frozenset(version.engines[0].constants)
        return Member(version, takes_sequences, on_device, on_device)

    def infer(
        self,
        inputs: Mapping[str, Any],
        request: Inference,
        *,
        outputs: Collection[str] | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Awaitable[Arrays]:
        """Each member reads the request's own priority and timeout by its own policy."""
        run = Run(self._members, request, self._admission, self._limits)
        wanted = tuple(self.signature.outputs if outputs is None else outputs)
        if request.sequence_id and (request.binding or self._bound()).takes_sequences:
            return self._in_turn(run, inputs, request, wanted)
        return self._run(run, inputs, request, wanted)

    async def _in_turn(
        self, run: Run, inputs: Mapping[str, Any], request: Inference, wanted: tuple[str, ...]
    ) -> Arrays:
        """A client that gets no answer may send the request again. So if a member's state may have
        moved on by then, the sequence ends."""
        end = partial(self._members.end_sequence, self.spec.steps, request.sequence_id)
        async with self._members.turns.taken((self.spec.name, request.sequence_id), end):
            goes_on = False
            try:
                outputs = await self._run(run, inputs, request, wanted)
            except Error:
                goes_on = not run.has_stepped
                raise
            else:
                waits = request.client_waits
                goes_on = request.sequence_end or waits is None or await waits()
            finally:
                if not goes_on:
                    end()
        return outputs

    async def _run(
        self, run: Run, inputs: Mapping[str, Any], request: Inference, wanted: tuple[str, ...]
    ) -> Arrays:
        binding: _Binding = request.binding or self._bound()
        placed, started = self._members.placed, perf_counter()
        plan = self._plan(binding, wanted, request.device_outputs)
        device, request.answer_labels = request.device, binding.labels
        if chooses := device is None and plan.uses_device and len(placed) > 1:
            device = self._members.least_busy_device()
            placed[device] += 1
        self._begin(binding.held, 1)
        ending, is_admitted = "cancelled", False
        run.priority = request.priority or binding.default_priority
        try:
            if run.may_wait:
                await self._admission.enter(run.priority, request.timeout_us)
                is_admitted = True
            answer = await run.through(plan.first, inputs, device)
            ending = "answered"
        except Error:
            ending = "failed"
            raise
        finally:
            self._end(binding.held, 1, ending, perf_counter() - started)
            if is_admitted:
                self._admission.leave()
            if chooses and device is not None:
                placed[device] -= 1
        request.answer_parameters = answer.parameters
        return answer.outputs

    def _begin(self, held: Collection[Version], count: int) -> None:
        self._running += count
        for version in held:
            version.holders += count

    def _end(self, held: Collection[Version], count: int, ending: str, seconds: float) -> None:
        self._begin(held, -count)
        self._ended[ending] += count
        if ending == "answered":
            self._seconds += count * seconds

    def chain(self, outputs: Collection[str] | None, count: int) -> "Chain | None":
        """The way for a bundle of so many requests, if it can take one and has room now."""
        binding = self._bound()
        plan = self._plan(
            binding, tuple(self.signature.outputs if outputs is None else outputs), ()
        )
        if plan not in binding.chains:
            first, inputs = plan.first, self.signature.inputs
            is_plain = not (self.spec.decoupled or binding.takes_sequences or self._limits)
            # A reply overwrites its request's inputs, and a tensor on the GPU cannot be cut.
            can_stack = not (plan.uses_device or any(f.tensor in inputs for f in first.results))
            is_fit = is_plain and can_stack and first.is_chain
            binding.chains[plan] = Chain(self, binding, first) if is_fit else None
        return binding.chains[plan] if self._admission.free >= count else None

    def _plan(self, binding: _Binding, wanted: tuple[str, ...], on_device: tuple[str, ...]) -> Plan:
        plans = binding.plans
        if (plan := plans.get((wanted, on_device))) is None:
            if len(plans) >= _REMEMBERED_PLANS:
                plans.clear()
                binding.chains.clear()
            plan = plan_for(self.spec, self.signature, binding.members, wanted, on_device)
            plans[wanted, on_device] = plan
        return plan

    def statistics(self) -> EngineStatistics:
        """As in Triton, each request that is answered counts as one execution."""
        answered, failed = self._ended["answered"], self._ended["failed"]
        return EngineStatistics(
            requests=answered + failed,
            executions=answered + failed,
            replays=0,
            failed=failed,
            cancelled=self._ended["cancelled"],
            expired=0,
            overloaded=0,
            queue_seconds=0.0,
            run_seconds=self._seconds,
            batches={1: (answered, self._seconds)} if answered else {},
            queued=(queued := self._admission.waiting),
            running=self._running - queued,
            lanes=0,
            graphs=0,
            sequences=0,
        )

    def waiting(self, priorities: Collection[int], most: int) -> int:
        return 0

    def sequence(self, initial: Mapping[str, Any]) -> None:
        return None

    async def aclose(self) -> None:
        if not self.closed:
            self.closed, self._binding = True, None
            self._members.catalog.on_change.remove(self._unbind)


class Chain:
    """An ensemble whose steps follow each other, as bundles use it. See ``pipelines.py``."""

    def __init__(self, ensemble: Ensemble, binding: _Binding, stage: Stage) -> None:
        self.stage = stage
        self.labels = binding.labels
        self.admission = ensemble._admission
        #: The inputs that may have to be copied. An instance takes those of a first step directly.
        self.copied = {
            feed.tensor
            for index, node in enumerate(stage.nodes)
            for feed in node.feeds
            if feed.tensor in ensemble.signature.inputs and (index or not node.member.spec.python)
        }
        self._ensemble = ensemble
        self._held = binding.held

    def enter(self, count: int) -> None:
        self.admission.free -= count
        self._ensemble._begin(self._held, count)

    def leave(self, count: int, error: object, seconds: float) -> None:
        ending = "failed" if isinstance(error, Error) else "cancelled" if error else "answered"
        self._ensemble._end(self._held, count, ending, seconds)
        self.admission.leave(count)

    def run(self, request: Inference) -> Run:
        """For a request that has entered, and has to go on alone."""
        return Run(self._ensemble._members, request, self.admission, {})


def ensemble_of(version: Version) -> Ensemble | None:
    first = version.engines[0] if version.engines else None
    return first if isinstance(first, Ensemble) else None
