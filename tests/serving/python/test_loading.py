import ast
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import anyio
import numpy as np
import pytest

from tests.serving.python.support import DOUBLE, ask
from tests.support import until
from trt_async import InvalidModel
from trt_async.serving import python
from trt_async.serving.interface import Inference
from trt_async.serving.repository import Repository

COMPLETING = """
@staticmethod
def auto_complete_config(config):
    config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [-1]})
    config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [-1]})
    config.set_max_batch_size(4)
    config.set_dynamic_batching()
    return config
"""


def environment(path):
    return f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{path}" }} }}'


def test_no_code_runs_unless_that_is_allowed(repository):
    repository.add("m", config=None)
    with pytest.raises(InvalidModel, match="--allow-python-models"):
        Repository(repository.path).read("m")


def test_only_an_instance_can_import_the_utilities():
    assert importlib.util.find_spec("triton_python_backend_utils") is None


def test_an_instance_needs_only_numpy_and_python_3_10():
    for file in (Path(python.__file__).parent / "backend").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            for name in names:
                assert name.partition(".")[0] in {"numpy", *sys.stdlib_module_names}, file


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (environment("$$TRITON_MODEL_DIRECTORY/env.tar.gz"), r"archive .*m/env.tar.gz"),
        (environment("/nowhere"), "has no bin/python"),
        ("instance_group { count: 100000 }", "1 to 256 instances"),
        ("instance_group { count: -1 }", "1 to 256 instances"),
        ('default_model_filename: "none.py"', "has no none.py"),
    ],
)
def test_a_configuration_is_refused(repository, config, cause):
    repository.add("m", config=config)
    with pytest.raises(InvalidModel, match=cause):
        Repository(repository.path, allow_python=True).read("m")


def test_a_client_cannot_choose_the_interpreter(repository):
    repository.add("m")
    override = {"parameters": {"EXECUTION_ENV_PATH": {"string_value": sys.prefix}}}
    with pytest.raises(InvalidModel, match="cannot change EXECUTION_ENV_PATH"):
        Repository(repository.path, allow_python=True).read("m", json.dumps(override))


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ("def execute(self:", r"SyntaxError.*m/1/model.py, line 11"),
        ("import absent", r"No module named 'absent' \(at m/1/model.py, line 11\)"),
        ("pass", "has no method execute"),
        ("pb.Novel", "trt-async's triton_python_backend_utils has no 'Novel'"),
        (f"def initialize(self, args):\n    1 / 0\n{DOUBLE}", "ZeroDivision.*line 12"),
        (f"def initialize(self, args):\n    os.abort()\n{DOUBLE}", "signal 6.*model.py, line 12"),
        ("os._exit(3)", "exited with status 3"),
        (COMPLETING.replace("FP32", "INT8") + DOUBLE, "data_type of input 'x' to TYPE_INT8"),
    ],
    ids=range(8),
)
async def test_a_failure_to_load_names_the_place(dry, repository, methods, cause):
    repository.add("m", methods, "instance_group { count: 2 }")
    with pytest.raises(InvalidModel, match=f"model 'm', version 1.*{cause}"):
        async with repository.serving(dry):
            pass


async def test_a_model_may_be_its_own_configuration(dry, repository):
    repository.add("m", COMPLETING + DOUBLE, config=None)
    async with repository.serving(dry) as served:
        config = served.find("m").config
        assert (config["max_batch_size"], "dynamic_batching" in config) == (4, True)
        assert await ask(served, [[1, 2]]) == [[2, 4]]


async def test_each_instance_is_told_who_it_is_and_is_finalized(dry, repository):
    methods = """
    def initialize(self, args):
        self.name = args["model_instance_name"] + "@" + args["model_instance_device_id"]
        (SIGNALS / f"{self.name}.json").write_text(json.dumps(args))
    def execute(self, requests): pass
    def finalize(self): tell(f"{self.name}.over")
    """
    groups = 'instance_group {} instance_group { name: "c" kind: KIND_CPU count: 2 }'
    folder = repository.add("m", methods, groups)
    async with repository.serving(dry, gpus=[2, 5]) as served:
        config = served.find("m").config
    told = {f.stem: json.loads(f.read_text()) for f in repository.path.parent.glob("*.json")}
    assert {name: each["model_instance_kind"] for name, each in told.items()} == {
        **dict.fromkeys(["m_0_0@2", "m_0_0@5"], "GPU"),
        **dict.fromkeys(["c_0@0", "c_1@0"], "CPU"),
    }
    assert told.keys() == {file.stem for file in repository.path.parent.glob("*.over")}
    assert (
        json.loads(told["c_1@0"]["model_config"])["input"][0]["name"] == config["input"][0]["name"]
    )
    assert (told["c_1@0"]["model_repository"], told["c_1@0"]["model_version"]) == (
        str(folder.parent),
        "1",
    )


async def test_an_edit_to_a_module_beside_it_is_reloaded(dry, repository):
    folder = repository.add("m", "import gain\n" + DOUBLE.replace("2 *", "self.gain.GAIN *"))
    (folder.parent / "gain.py").write_text("GAIN = 3")
    async with repository.serving(dry, mode="explicit", load_models=["m"]) as served:
        assert await ask(served) == [3]
        (folder.parent / "gain.py").write_text("GAIN = 4")
        await served.load("m")
        assert await ask(served) == [4]
    assert not list(repository.path.rglob("*.pyc"))


async def test_an_environment_needs_nothing_but_numpy(dry, repository):
    folder = repository.add(
        "m",
        "import only_here, importlib.util as util\nassert not util.find_spec('msgspec')\n" + DOUBLE,
        environment("$$TRITON_MODEL_DIRECTORY/env"),
    )
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", folder.parent / "env"], check=True
    )
    (packages,) = folder.parent.glob("env/lib/*/site-packages")
    (packages / "only_here.py").touch()
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    async with repository.serving(dry) as served:
        assert await ask(served) == [2]


async def test_readiness_follows_is_ready(dry, repository):
    repository.add("m", "async def is_ready(self): return (SIGNALS / 'well').exists()" + DOUBLE)
    async with repository.serving(dry) as served:
        assert not await served.is_ready("m")
        repository.tell("well")
        await until(lambda: served.version("m", 0).ready)


async def test_warm_up_samples_are_run_and_not_counted(dry, repository):
    methods = """
    seen = []
    def execute(self, requests):
        self.seen += [each.as_numpy().tolist() for each in requests[0].inputs()]
        return [pb.InferenceResponse([], parameters={"seen": repr(self.seen)})]
    """
    config = """
    input { name: "t" data_type: TYPE_STRING dims: 2 optional: true }
    model_warmup { name: "zeros" batch_size: 1
        inputs { key: "t" value { data_type: TYPE_STRING dims: 2 zero_data: true } } }
    model_warmup { name: "file" batch_size: 1
        inputs { key: "t" value { data_type: TYPE_STRING dims: 2 input_data_file: "t" } } }
    """
    folder = repository.add("m", methods, config, tensors="")
    (folder.parent / "warmup").mkdir()
    (folder.parent / "warmup" / "t").write_bytes(b"\2\0\0\0hi\1\0\0\0\0 and more")
    async with repository.serving(dry) as served:
        assert (await served.statistics("m"))[0]["inference_count"] == 0
        seen = ast.literal_eval((await served.infer(Inference("m", 0, {}))).parameters["seen"])
        assert {tuple(each) for each in seen} == {(b"", b""), (b"hi", b"\0")}


async def test_the_server_knows_while_a_model_is_loading(dry, repository):
    repository.add("m", 'def initialize(self, args): tell("begun"); wait("go")' + DOUBLE)
    async with repository.serving(dry, mode="explicit") as served:
        assert not served.is_loading()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(served.load, "m")
            await repository.wait("begun")
            is_loading = served.is_loading()
            repository.tell("go")
        assert (is_loading, served.is_loading()) == (True, False)
