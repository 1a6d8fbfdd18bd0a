"""Names the stage that made pipelines slow, and says what would help.

More instances shorten only the wait for an instance. So they are advised for a Python model only if
it has most of the critical path, a good part of that was such a wait, and its instances were busy
with work of their own, rather than waiting for another model or for the server.
"""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from trt_async.analysis.causes import ACTIVITIES, REMEDIES
from trt_async.analysis.measures import counted, format_us
from trt_async.analysis.stage_times import StageTimes

_NOTABLE = 0.2  # A smaller share of a stage's time is not worth a remedy.

_KINDS = {"engine": "the engine", "python": "the Python model", "ensemble": "the ensemble"}

#: Why a Python model's requests waited other than for a busy instance, and what to do then.
_EXCUSES = {
    "sequence": (
        "for earlier steps of the same sequence",
        "The steps of a sequence run one at a time, so make each faster or send them less often.",
    ),
    "crash": ("while an instance that had crashed was replaced", "Find out why it crashed."),
    "loop": ("while the server's event loop was stalled", REMEDIES["loop"]),
}


class Bottleneck(NamedTuple):
    stage: str | None = None
    cause: Literal["waited", "ran"] | None = None
    add_instances: str | None = None  # The Python model that should have more.
    sentence: str = ""
    evidence: tuple[str, ...] = ()
    remedy: str = ""


def bottleneck(models: Mapping[str, StageTimes], whose: str) -> Bottleneck:
    if not (whole := sum(times.critical for times in models.values())):
        return Bottleneck()
    name, times = max(models.items(), key=lambda it: it[1].critical)
    cause: Literal["waited", "ran"] | None = "waited" if times.waited > times.ran else "ran"
    if times.kind == "ensemble":
        how = "between its steps"
    elif 2 * times.split < times.calls:
        cause, how = None, "there, and the log does not split that"
    else:
        place = "for an instance" if times.kind == "python" else "in its queue"
        waited, ran = times.waited / whole, times.ran / whole
        how = f"there, {waited:.0%} waiting {place} and {ran:.0%} running"
    listed = "listed " * any(each.unlisted for each in models.values())
    sentence = (
        f"The slowest stage is {_KINDS[times.kind]} {name}: {times.critical / whole:.0%} of "
        f"{whose} {listed}time was spent {how}."
    )
    if cause is None:
        return Bottleneck(name, sentence=sentence)
    evidence = tuple(_evidence(name, times))
    add_instances, remedy = _remedy(name, models)
    return Bottleneck(name, cause, add_instances, sentence, evidence, remedy)


def _evidence(name: str, times: StageTimes) -> Iterator[str]:
    if times.kind == "python":
        wait, run = times.wait_us / times.calls, times.run_us / times.calls
        each = "Its request" if times.calls == 1 else f"On average its {times.calls:,} requests"
        yield (
            f"{name} has {counted(times.instances, 'instance')}. "
            f"{each} waited {format_us(wait)} and ran for {format_us(run)}."
        )
        for cause, us in times.excused.items():
            if us > _NOTABLE * times.waited:
                yield f"{min(us / times.waited, 1):.0%} of that wait was {_EXCUSES[cause][0]}."
        if times.late_us > _NOTABLE * times.run_us > 0:
            late = min(times.late_us / times.run_us, 1)
            yield f"{late:.0%} of its run was after execute had returned, waiting for the server."
        if (calls := times.callees.total()) > _NOTABLE * times.ran:
            yield f"{calls / (calls + times.ran):.0%} of its run went on calls to other models."
    elif own := times.causes.total():
        [(cause, us)] = times.causes.most_common(1)
        yield f"In the engine, {us / own:.0%} of the time was spent {ACTIVITIES[cause]}."
        if own < (1 - _NOTABLE) * times.critical and times.split == times.calls:
            yield (
                f"The engine had only {own / times.critical:.0%} of the stage's time. The rest was "
                "the server's: a build for new shapes, a sequence's turn or the event loop."
            )


def _remedy(name: str, models: Mapping[str, StageTimes]) -> tuple[str | None, str]:
    times = models[name]
    if times.kind != "python":
        return None, _remedy_elsewhere(times)
    for_an_instance = times.waited - times.excused.total()
    for cause, us in times.excused.most_common(1):
        if us > max(for_an_instance, times.ran):
            return None, _EXCUSES[cause][1]
    if 2 * times.late_us > times.run_us:
        return None, (
            f"The limit is the server's event loop and not {name}, so more instances would not "
            "help. Let it take batches, send larger requests, or run more servers."
        )
    if for_an_instance < _NOTABLE * times.critical:
        return None, (
            f"Profile the execute of {name}, and make it faster or move its work into an engine. "
            "It seldom had to wait for an instance, so more of them would not make it faster."
        )
    if times.callees.total() <= times.ran:
        return name, (
            f"Add instances of {name}: in its config.pbtxt, raise instance_group {{ count }} from "
            f"{times.instances}. Each is a process, so this helps while there are idle cores."
        )
    [(callee, _)] = times.callees.most_common(1)
    blocked = f"The instances of {name} were mostly waiting for {callee}, so start there."
    if callee in models and models[callee].kind != "python":
        return None, f"{blocked} {_remedy_elsewhere(models[callee])}".rstrip()
    return callee, (
        f"{blocked} Add instances of {callee}: in its config.pbtxt, raise instance_group "
        f"{{ count }}, and give {name} enough to keep them busy."
    )


def _remedy_elsewhere(times: StageTimes) -> str:
    if times.kind == "ensemble":
        return (
            "Between steps, a request waits for the server's event loop, for its sequence's earlier"
            " requests, for room under max_inflight_requests, or for its client to read a stream."
        )
    return REMEDIES[times.causes.most_common(1)[0][0]] if times.causes.total() else ""
