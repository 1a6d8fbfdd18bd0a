import json
import re

import ml_dtypes
import numpy as np
import pytest

from tests import models
from tests.serving.python.support import ask
from tests.support import gather
from trt_async import InferenceError, InvalidInput, Unavailable
from trt_async.serving.interface import AlreadyExists, Inference, NotFound
from trt_async.serving.protocol import CONFIG_TYPES
from trt_async.serving.strings import BYTES, Strings

EVERY_TYPE = "".join(
    f'input {{ name: "{name}" data_type: {name} dims: -1 optional: true }}'
    f'output {{ name: "{name}" data_type: {name} dims: -1 }}'
    for name in CONFIG_TYPES.values()
)


def scripted(repository, **options):
    """A model that evaluates each request's parameter ``code``."""
    methods = """
    def execute(self, requests):
        return eval(json.loads(requests[0].parameters())["code"], globals(), locals())
    """
    repository.add("m", methods, **options)


async def run(served, code, **fields):
    request = Inference("m", 0, {"x": np.float32([1, 2])}, parameters={"code": code}, **fields)
    return await served.infer(request)


@pytest.mark.parametrize("through", ["tensor", "pb.Tensor.from_dlpack(tensor.name(), tensor)"])
async def test_every_type_and_size_comes_back_as_it_went(dry, repository, through):
    methods = f"""
    def execute(self, requests):
        same = lambda tensor: tensor if tensor.triton_dtype() == 13 else {through}
        return [pb.InferenceResponse(map(same, request.inputs())) for request in requests]
    """
    repository.add("m", methods, tensors=EVERY_TYPE)
    random = np.random.default_rng(0)
    async with repository.serving(dry) as served:
        for size in (0, 1, 3, 300, 70_000):
            given = {
                name: random.integers(0, 2 if dtype.kind == "b" else 120, size).astype(dtype)
                for dtype, name in CONFIG_TYPES.items()
                if dtype != BYTES and size != 3
            }
            texts = [b"\0\xff" * (index % 3) for index in range(size)]
            request = Inference("m", 0, given | {"TYPE_STRING": Strings.of(texts, (size,))})
            found = (await served.infer(request)).outputs
            assert list(found.pop("TYPE_STRING").elements()) == texts
            assert found.keys() == given.keys()
            for name, array in given.items():
                assert (found[name].dtype, found[name].tobytes()) == (array.dtype, array.tobytes())
    assert np.dtype(ml_dtypes.bfloat16) in CONFIG_TYPES


async def test_large_tensors_keep_their_values_while_others_pass(dry, repository):
    methods = """
    def execute(self, requests):
        self.first = getattr(self, "first", x_of(requests[0]))
        assert (self.first == 0).all()
        return [answer(x_of(request)) for request in requests]
    """
    repository.add("m", methods)
    async with repository.serving(dry) as served:
        kept = []
        for value in range(40):
            request = Inference("m", 0, {"x": np.full(50_000, value, "f")})
            answer = await served.infer(request)
            kept += [(value, answer.outputs["y"])] * (value % 3 == 0)
        assert all((y == value).all() for value, y in kept)


async def test_what_a_request_and_a_response_carry(dry, repository):
    scripted(repository, config='output { name: "z" data_type: TYPE_STRING dims: 1 }')
    about = ["request_id", "correlation_id", "flags", "timeout"]
    about += ["is_cancelled"]
    code = f"""[answer([0], parameters={{
        "n": 1, "about": json.dumps(list(map(lambda m, r=requests[0]: getattr(r, m)(), {about})))
    }})]"""
    async with repository.serving(dry) as served:
        fields = {"id": "é", "sequence_id": "s", "sequence_end": True, "timeout_us": 10**8}
        answer = await run(served, code, outputs=("z",), **fields)
        assert answer.outputs == {}
        assert json.loads(answer.parameters["about"]) == ["é", "s", 2, 10**8, False]
        code = "[answer([requests[0].requested_output_names() == {'y'}])]"
        assert (await run(served, code, outputs=("y",))).outputs["y"] == 1
        for array, text in [("[3]", b"3"), ("['é']", "é".encode()), (r"[b'\xff']", b"\xff")]:
            kind = "object" if array == "[3]" else None
            code = f"[pb.InferenceResponse([pb.Tensor('z', np.array({array}, {kind}))])]"
            assert list((await run(served, code)).outputs["z"].elements()) == [text]
        code = "[answer(np.arange(6, dtype='f').reshape(2, 3).T[1])]"
        assert (await run(served, code)).outputs["y"].tolist() == [1, 4]
        code = "[answer(np.negative(x := x_of(requests[0]), out=x))]"
        assert (await run(served, code)).outputs["y"].tolist() == [-1, -2]
        undeclared = "[pb.InferenceResponse([pb.Tensor('w', np.ones(1))])]"
        assert (await run(served, undeclared)).outputs == {}


async def test_a_mistake_fails_its_request_and_no_later_one(dry, repository):
    scripted(repository)
    failing = "[pb.InferenceResponse(error=pb.TritonError('no \\udcff', pb.TritonError.{}))]".format
    cases = [
        ("1 / 0", InferenceError, "ZeroDivisionError: division by zero (at m/1/model.py, line 12)"),
        ("__import__('sys').exit(1)", InferenceError, "SystemExit: 1 (at m/1/model.py, line 12)"),
        ("[]", InferenceError, "for each of its 1 requests, got 0"),
        ("answer([1])", InferenceError, "got a InferenceResponse"),
        ("None", InferenceError, "got NoneType"),
        ("[3]", InferenceError, "got int"),
        ("pb.Tensor('', np.ones(1))", InferenceError, "name cannot be ''"),
        ("pb.Tensor('y', np.ones(1, complex))", InferenceError, "complex128"),
        ("pb.Tensor.from_dlpack('y', np.ones((2, 2)).T)", InferenceError, "contiguous"),
        ("pb.Tensor.from_dlpack('y', 3)", InferenceError, "expected a DLPack tensor"),
        ("answer([1], parameters={'a': []})", InferenceError, "a bool, int, float or str"),
        ("requests[0].get_response_sender() and None", InferenceError, "let go of the request"),
        (failing("INTERNAL"), InferenceError, "model 'm': no \\udcff"),
        (failing("INVALID_ARG"), InvalidInput, "no"),
        (failing("NOT_FOUND"), NotFound, "no"),
        (failing("UNAVAILABLE"), Unavailable, "no"),
        (failing("ALREADY_EXISTS"), AlreadyExists, "no"),
    ]
    async with repository.serving(dry) as served:
        pid = (await run(served, "[answer([os.getpid()])]")).outputs["y"]
        for code, kind, text in cases:
            with pytest.raises(kind, match=re.escape(text)):
                await run(served, code)
        assert (await run(served, "[answer([os.getpid()])]")).outputs["y"] == pid


async def test_an_error_response_fails_only_its_own_request(dry, repository):
    methods = """
    async def execute(self, requests):
        await asyncio.sleep(0)
        error = lambda request: pb.TritonError("odd") if x_of(request) % 2 else None
        return [answer([[len(requests)]], error=error(request)) for request in requests]
    """
    repository.add("m", methods, "max_batch_size: 4 dynamic_batching {}")
    async with repository.serving(dry) as served:
        even, odd = await gather(ask(served, [[0]]), ask(served, [[1]]))
        assert (even, str(odd)) == ([[2]], "model 'm': odd")


async def test_a_sender_may_answer_later_but_only_once(dry, repository):
    methods = """
    def execute(self, requests):
        threading.Thread(target=self.later, args=[requests[0].get_response_sender()]).start()
    def later(self, sender):
        sender.send(answer([7]))
        try:
            sender.send(answer([8]))
        except pb.TritonModelException:
            sender.send(flags=FINAL)
            tell("refused")
    """
    repository.add("m", methods)
    async with repository.serving(dry) as served:
        assert await ask(served) == [7]
        await repository.wait("refused")


async def test_instances_add_to_the_same_metrics_until_they_are_unloaded(dry, repository):
    methods = """
    def initialize(self, args):
        family = lambda name, kind: pb.MetricFamily(name, "a\\nb", getattr(pb.MetricFamily, kind))
        self.calls = family("calls_total", "COUNTER").Metric(labels={"who": 'a"\\n'})
        self.sizes = family("sizes", "HISTOGRAM").Metric(labels={}, buckets=[1, 5])
        family("level", "GAUGE").Metric(labels={}).set(-2)
        self.calls.increment(1)
        for name, kind in [("trt_async_healthy", "GAUGE"), ("a b", "GAUGE"), ("level", "COUNTER")]:
            try:
                family(name, kind)
            except pb.TritonModelException:
                continue
            assert False, name
    def execute(self, requests):
        self.sizes.observe(5)
        return [answer([self.calls.value()])]
    """
    repository.add("m", methods, "instance_group { count: 2 }")
    async with repository.serving(dry, mode="explicit", load_models=["m"]) as served:
        assert await ask(served) == [2]
        lines = (await served.metrics()).decode().splitlines()
        expected = ['calls_total{who="a\\"\\n"} 2.0', "# TYPE calls_total counter", "level -2.0"]
        expected += ['sizes_bucket{le="1.0"} 0.0', 'sizes_bucket{le="5.0"} 1.0', "sizes_sum 5.0"]
        assert set(expected) <= set(lines)
        await served.unload("m")
        assert b"calls_total" not in await served.metrics()


async def test_what_a_model_logs_stays_text(dry, repository, capfd):
    scripted(repository)
    async with repository.serving(dry) as served:
        await run(served, r"[pb.Logger.log_warn('\x1b[2J\n[error] x') or answer([0])]")
        await run(served, "[pb.Logger.log_verbose('unheard') or print('printed') or answer([0])]")
    assert capfd.readouterr() == ("", "[warning] m: \\x1b[2J\n    [error] x\nprinted\n")


@pytest.mark.gpu
async def test_an_output_may_be_on_the_gpu(dry, repository, tmp_path):
    methods = f"""
    def execute(self, requests):
        import trt_async
        with trt_async.open_blocking() as harness:
            engine = harness.load({str(models.save(tmp_path, models.DOUBLE))!r}, max_batch=2)
            y = engine.infer({{"x": x_of(requests[0])[None]}}, device_outputs=True)["y"]
            assert y.__dlpack_device__()[0] == 2
            return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", y.__dlpack__())])]
    """
    repository.add("m", methods)
    async with repository.serving(dry) as served:
        assert await ask(served, [1, 2, 3, 4]) == [[2, 4, 6, 8]]


async def test_subclasses_of_text_and_numbers_count_as_their_values(dry, repository):
    methods = """
    Name = __import__("enum").Enum("Name", {"X": "x", "Y": "y", "CALLEE": "double"}, type=str)
    def execute(self, requests):
        name, x = self.Name, x_of(requests[0])
        made = pb.InferenceRequest(name.X, name.X, [pb.Tensor(name.X, x)], [name.Y], name.CALLEE)
        assert (made.request_id(), made.correlation_id()) == ("x", "x")
        assert made.requested_output_names() == {"y"}
        assert pb.is_model_ready(name.CALLEE) and pb.TritonError(name.X).message() == "x"
        y = made.exec().output_tensors()[0].as_numpy()
        about = {name.X: np.str_("a"), "b": np.float64(0.5), "c": pb.TritonError.NOT_FOUND}
        return [pb.InferenceResponse([pb.Tensor(name.Y, y), pb.Tensor("y", x)], parameters=about)]
    """
    repository.add("m", methods)
    repository.add("double")
    async with repository.serving(dry) as served:
        found = await served.infer(Inference("m", 0, {"x": np.float32([1])}))
        assert found.outputs["y"].tolist() == [2]  # Triton's clients take the first of a name.
        assert found.parameters == {"x": "a", "b": 0.5, "c": 2}


async def test_any_exception_is_told_briefly_with_its_place(dry, repository):
    methods = """
    class Mute(pb.TritonModelException):
        def __str__(self): 1 / 0
    def execute(self, requests):
        noted = KeyError("noted")
        noted.__notes__ = ["a note"]
        __import__("sys").stderr.close()
        raise [noted, ValueError("long" * 10**6), self.Mute()][int(x_of(requests[0])[0])]
    """
    repository.add("m", methods)
    async with repository.serving(dry) as served:
        for index, start in enumerate(["KeyError: 'noted'", "ValueError: long", "Mute"]):
            with pytest.raises(InferenceError, match=rf"(?s){start}.{{0,20000}}line 17\)$"):
                await ask(served, [index])
