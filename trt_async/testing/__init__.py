"""The gates, for your own test suite. The pytest plugin is ``trt_async.testing.plugin``."""

from trt_async.testing.foreign import ForeignStream
from trt_async.testing.scenario import Scenario
from trt_async.testing.sweep import Outcome, Sweep, Trial, fault_sweep

__all__ = ["ForeignStream", "Outcome", "Scenario", "Sweep", "Trial", "fault_sweep"]
