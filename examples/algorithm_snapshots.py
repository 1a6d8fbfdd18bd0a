"""A selector keeps a distrusted tactic out of a build, and copies each choice while it is lent."""

from trt_async.events import AlgorithmSeen
from trt_async.gates import algorithm_surface
from trt_async.testing import Scenario


def all_but_13(choices):
    return [index for index, choice in enumerate(choices) if choice.tactic != "13"]


with Scenario(line="10") as s:
    selector = s.selector(all_but_13)
    s.choose(selector, "conv1", {11: 0.40, 12: 0.25, 13: 0.10})
    s.choose(selector, "dense", {21: 0.05, 22: 0.08})

for event in s.events:
    if isinstance(event, AlgorithmSeen):
        print(f"{event.layer}: tactic {event.tactic}, {event.timing_ms} ms")
print("On RTX:", algorithm_surface("rtx").blockers[0])
print(s.report)
