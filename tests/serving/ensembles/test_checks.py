"""What is refused at load, and by ``serve --check`` in the same words."""

import pytest

from tests.serving.ensembles.support import ADD, DECOUPLED, PLAIN, ROWS, XY, chain, step
from tests.serving.repository.support import tensor
from tests.serving.test_check import check
from trt_async import Error

TWO_OUTPUTS = PLAIN + tensor("output", "z", 4)
ONE = chain("f")

REFUSED = {
    "with 1 to 1024 steps, got 0": ([], PLAIN),
    "cannot have instance_group": (ONE, PLAIN + "instance_group { count: 2 }"),
    "cannot have optimization": (ONE, PLAIN + "optimization {}"),
    "cannot have model_warmup": (ONE, PLAIN + "model_warmup {}"),
    "must declare its inputs and its outputs": (ONE, ROWS),
    "'z' needs dims and a data_type": (ONE, PLAIN + 'output { name: "z" }'),
    "step[0] (model 'f') has no output_map": ([step("f", "x", "")], PLAIN),
    "has the model_version -2": ([step("f", "x", "y", -2)], PLAIN),
    "step[1] (model 'f') writes 'y', and so does step[0]": (ONE * 2, PLAIN),
    "writes 'x', which is an input": ([*ONE, step("f", "y", "x")], PLAIN),
    "step[0] (model 'f') reads 'w', which is not an input": ([step("f", "w", "y")], PLAIN),
    "no step writes the output 'z'": (ONE, TWO_OUTPUTS),
    "no step reads the input 'w'": (ONE, PLAIN + tensor("input", "w", 4)),
    "step[1] (model 'f') writes 't', which is not an output": ([*ONE, step("f", "x", "t")], PLAIN),
    "cycle: step[1] (model 'f') reads 'y' from step[0] (model 'add'), and step[0]": (
        [step("add", "a=x b=t", "y"), step("f", "y", "t")],
        PLAIN,
    ),
    "cycle: 'm' has a step for 'm'": (chain("m"), PLAIN),
    "step[1] (model 'none') cannot run": (chain("f", "none"), PLAIN),
    "version 2": ([step("f", "x", "y", 2)], PLAIN),
    "step[0] (model 'f') has no input 'a', but only ['x']": ([step("f", "a=x x", "y")], PLAIN),
    "step[0] (model 'add') has no output 'z'": ([step("add", "a=x b=x", "z=y")], PLAIN),
    "step[0] (model 'add') needs the input 'b'": ([step("add", "a=x", "y")], PLAIN),
    "max_batch_size 4, which is less than the ensemble's 8": (ONE, "max_batch_size: 8 " + XY),
    "'x' is TYPE_INT32 as the ensemble's input, but TYPE_FP32 as input 'a' of step[0]": (
        [step("add", "a=x b=x", "y")],
        PLAIN.replace("FP32", "INT32", 1),
    ),
    "'t1' has the shape [-1, 4] as output 'y' of step[0] (model 'f'), but [-1, 5] as input": (
        chain("f", "wide"),
        PLAIN,
    ),
    "the inputs of step[1] (model 'add') must all descend from the same decoupled step": (
        [step("stream", "x", "t"), step("add", "a=x b=t", "y")],
        PLAIN,
    ),
    "but it has 'y' from step[0] (model 'stream') and 'z' from step[1] (model 'stream')": (
        [step("stream", "x", "y"), step("stream", "x", "z")],
        TWO_OUTPUTS,
    ),
}


def checked(repository):
    return check(f"--model-repository={repository.path}", "--allow-python-models")


@pytest.mark.parametrize("cause", REFUSED)
async def test_a_fault_is_named(dry, repository, cause):
    steps, config = REFUSED[cause]
    repository.function("f")
    repository.function("stream", config=DECOUPLED)
    repository.function("wide", config=PLAIN.replace("[4]", "[5]", 1))
    if "'add'" in "".join(steps):
        repository.engine("add", ADD)
    repository.ensemble(*steps, config=config)
    status, said = checked(repository)
    assert (status, cause in said, "Found 1 problem" in said) == (2, True, True), said
    with pytest.raises(Error, match=r"^model 'm'") as refusal:
        async with repository.serving(dry):
            pass
    assert cause in str(refusal.value)


def test_the_check_finds_a_cycle_of_ensembles_and_a_missing_version(repository):
    repository.ensemble(*chain("b"), name="a")
    repository.ensemble(*chain("a"), name="b")
    repository.ensemble(*chain("a"), name="c")
    (repository.path / "c" / "1").rmdir()
    _, said = checked(repository)
    assert "'a' has a step for 'b', which has a step for 'a'" in said
    assert "An ensemble needs a folder for one" in said


def test_the_check_refuses_nothing_that_only_a_load_could_tell(repository):
    repository.function("completes", config="")
    (repository.path / "completes/1/model.py").write_text("def auto_complete_config(c): 1 / 0")
    (plan := repository.path / "plan" / "1").mkdir(parents=True)
    (plan / "model.plan").write_bytes(b"ftrt" + bytes(60))
    repository.ensemble(*chain("completes", "plan"))
    assert checked(repository)[0] == 0


async def test_it_is_described_as_triton_describes_it(dry, repository):
    repository.function("stream", config=DECOUPLED)
    repository.ensemble(*chain("stream"), name="inner")
    repository.ensemble(*chain("inner"))
    repository.function("f")
    repository.ensemble(*chain("f"), name="claims", config=DECOUPLED)
    async with repository.serving(dry) as served:
        info = served.find("m")
        assert served.find("claims").config["model_transaction_policy"] == {"decoupled": False}
    assert (info.platform, info.decoupled, info.inputs["x"].shape) == ("ensemble", True, (-1, 4))
    assert (info.config["backend"], info.config["instance_group"]) == ("", [])
    assert info.config["model_transaction_policy"] == {"decoupled": True}
    assert info.config["ensemble_scheduling"]["step"][0]["model_version"] == -1
    assert not info.config.keys() & {"dynamic_batching", "optimization"}
