"""Ensembles and warm-up samples, with Python models in processes of their own."""

import sys

import pytest

from tests import models
from tests.serving.ensembles.support import chain
from tests.serving.python.support import TENSORS, Folder, ask
from trt_async import Error

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Python models need Linux.")

SAMPLE = """model_warmup { name: "s" batch_size: 1
    inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }"""


@pytest.fixture
def repository(tmp_path):
    return Folder(tmp_path / "models")


def add_ensemble(repository, name, *members):
    (repository.path / name / "1").mkdir(parents=True)
    config = f'platform: "ensemble" {TENSORS} ensemble_scheduling {{ {" ".join(chain(*members))} }}'
    (repository.path / name / "config.pbtxt").write_text(config)


@pytest.mark.parametrize(
    "scheduling",
    [
        "dynamic_batching { default_queue_policy { max_queue_size: 1 } }",
        "sequence_batching {}",
        "model_transaction_policy { decoupled: true }",
    ],
)
async def test_every_instance_is_warmed_and_nothing_is_counted(dry, repository, scheduling):
    methods = """
    def initialize(self, args):
        self.name, self.decoupled = args["model_instance_name"], "decoupled" in args["model_config"]
    def execute(self, requests):
        tell(self.name)
        if not self.decoupled:
            return [answer([[1]]) for _ in requests]
        for request in requests:
            request.get_response_sender().send(answer([[1]]))
            request.get_response_sender().send(flags=FINAL)
    """
    config = f"max_batch_size: 4 instance_group {{ count: 2 }} {scheduling} {SAMPLE}"
    repository.add("m", methods, config)
    async with repository.serving(dry) as served:
        assert sorted(each.name for each in repository.path.parent.glob("m_*")) == [
            "m_0_0",
            "m_0_1",
        ]
        figures = served.version("m", 0).engines[0].statistics()
    assert (figures.requests, figures.executions, figures.sequences) == (0, 0, 0)


async def test_a_sample_that_fails_is_a_failed_load(dry, repository):
    repository.add("m", "def execute(self, requests): 1 / 0", SAMPLE)
    with pytest.raises(Error, match=r"(?s)model 'm'.*warm-up sample 's'.*ZeroDivisionError"):
        async with repository.serving(dry):
            pass


async def test_a_warm_up_may_call_an_ensemble_and_a_cycle_through_one_is_refused(dry, repository):
    methods = """
    def execute(self, requests):
        x = x_of(requests[0])
        response = call("outer" if x[0] < 0 else "inner", x).exec()
        if response.has_error():
            raise pb.TritonModelException(response.error().message())
        return [answer(response.output_tensors()[0].as_numpy())]
    """
    repository.add("m", methods, SAMPLE)
    (folder := repository.path / "negate" / "1").mkdir(parents=True)
    models.save(folder, "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    (folder.parent / "config.pbtxt").write_text(TENSORS)
    add_ensemble(repository, "inner", "negate")
    add_ensemble(repository, "outer", "m", "negate")
    async with repository.serving(dry) as served:
        assert await ask(served, [3], "outer") == [3]
        with pytest.raises(Error, match="'m' -> 'outer' -> 'm' form a cycle"):
            await ask(served, [-3], "outer")
