"""An engine, as the scheduler knows it and as it is on the GPU."""

from dataclasses import dataclass, field

from trt_async._outcome import Outcome
from trt_async.execution.instance import Instance
from trt_async.execution.job import Job
from trt_async.runtime.replica import Replica
from trt_async.runtime.reporter import Reporter
from trt_async.scheduling import actions
from trt_async.scheduling.engine import EngineScheduler
from trt_async.tensors.call import Call


@dataclass(slots=True, eq=False)
class Served:
    schedule: EngineScheduler
    replica: Replica
    reporter: Reporter
    instances: dict[actions.InstanceEntry, Instance]  # The replica's worker adds and removes these.
    jobs: dict[actions.Run, Job] = field(default_factory=dict)
    calls: set[Call] = field(default_factory=set)  # Those that have not ended.
    closed: Outcome = field(default_factory=Outcome)
