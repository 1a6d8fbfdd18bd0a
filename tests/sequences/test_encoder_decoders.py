"""Whisper and T5 with their published weights, against transformers' ``generate``.

``nox -s exports`` runs these, in an environment that has PyTorch.
"""

import contextlib
import io
import os
import re
import runpy
import shutil
import subprocess
import wave
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import anyio
import numpy as np
import pytest

import trt_async
from tests.sequences.test_voice_activity import RATE, write_wav
from tests.support import command, logged, python, reference_session, until
from trt_async.events import Stepped

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ["torch", "transformers", "onnxscript"])),
    reason="needs PyTorch, transformers and onnxscript, as in `nox -s exports`",
)

ROOT = Path(__file__).parents[2]
EXPORT = ROOT / "examples" / "encoder_decoders" / "export.py"
TRANSCRIBE = EXPORT.with_name("transcribe.py")
WHISPER, T5 = "openai/whisper-tiny", "google-t5/t5-small"
SPOKEN = [
    "Thank you very much for your help, and I hope to see you again next week.",
    "Please open the window and close the door.",
    "I would like a cup of coffee, please.",
    "Good morning.",
]
WRITTEN = [
    "translate English to French: The Commission has presented a report to the European Parliament "
    "on the protection of the environment, the safety of children, the rights of women, the price "
    "of energy, the quality of water and the future of agriculture in the Member States of the "
    "European Union.",
    "translate English to German: The house is small, but the garden is wonderful.",
    "translate English to Romanian: I would like a cup of coffee, please.",
    "translate English to German: Good morning.",
]
AXES = {"length": (1, 1, 4), "past": (0, 63, 127), "total": (1, 64, 128)}


@dataclass
class Model:
    folder: Path
    axes: dict  # Those of the encoder, apart from its batch.
    prompt: list
    end: int
    sources: list  # The encoder's inputs for each caller.
    expected: list  # The tokens that transformers generates from each, with the end.


def speech(text):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    wav = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text])
    with wave.open(io.BytesIO(wav)) as file:
        audio = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        samples = len(audio) * RATE // file.getframerate()
    return (0.5 * np.fft.irfft(np.fft.rfft(audio), samples)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("needs the published weights, and HF_HUB_OFFLINE is set")
    yield (folder := tmp_path_factory.mktemp("exports"))
    shutil.rmtree(folder)  # It is large, and pytest keeps the folders of several runs.


@pytest.fixture(scope="module")
def whisper(folder):
    import torch
    import transformers

    # For a hum, the likeliest token is a bracket, which transformers suppresses.
    recordings = [*map(speech, SPOKEN), 0.3 * np.sin(0.04 * np.arange(3 * RATE))]
    done = python(EXPORT, WHISPER, "whisper-tiny", cwd=folder)
    assert done.returncode == 0, done.stderr
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    features = processor(recordings, sampling_rate=RATE, return_tensors="np").input_features
    sources, end = [{"input_features": x[None]} for x in features], model.config.eos_token_id
    expected = [
        [*model.generate(torch.tensor(x[None]), language="en", task="transcribe")[0].tolist(), end]
        for x in features
    ]
    processor.tokenizer.set_prefix_tokens("english", "transcribe")
    prompt = processor.tokenizer.prefix_tokens
    return Model(folder / "whisper-tiny", {}, prompt, end, sources, expected)


@pytest.fixture(scope="module")
def t5(folder):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.T5ForConditionalGeneration.from_pretrained(T5)
    runpy.run_path(EXPORT)["export"](model, folder / "t5")
    sources = [dict(tokenizer(text, return_tensors="np")) for text in WRITTEN]
    ids = [torch.tensor(source["input_ids"]) for source in sources]
    expected = [model.generate(x, max_new_tokens=100)[0, 1:].tolist() for x in ids]
    assert tokenizer.decode(expected[-1], skip_special_tokens=True) == "Guten Morgen."
    assert len(expected[0]) > 64, "one text must outgrow the first length bucket"
    assert len({x.shape for x in ids}) == len(ids)
    prompt, end = [model.config.decoder_start_token_id], tokenizer.eos_token_id
    return Model(folder / "t5", {"source": (1, 32, 128)}, prompt, end, sources, expected)


@pytest.fixture(params=["whisper", "t5"])
def model(request):
    return request.getfixturevalue(request.param)


def test_padding_changes_no_token_in_onnx_runtime(model):
    """The past is padded on the left and the source on the right, both with junk."""
    pytest.importorskip("onnxruntime")
    encoder, decoder = (reference_session(model.folder / f"{n}coder.onnx") for n in ("en", "de"))

    def run(session, inputs):
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, inputs), strict=True))

    for source, expected in zip(model.sources[1:], model.expected[1:], strict=True):
        if "attention_mask" in source:
            source = {name: np.pad(x, [(0, 0), (0, 9)]) for name, x in source.items()}
        inputs, tokens, seen = run(encoder, source), list(model.prompt), 0
        for name in [name for name in inputs if name != "cross.mask"]:
            inputs[name.replace("cross", "past")] = np.full_like(inputs[name][:, :, :7], 3)
        for _ in expected:
            inputs["input_ids"] = np.array([tokens[seen:]])
            inputs["position_ids"] = np.arange(seen, len(tokens))[None]
            inputs["attention_mask"] = np.array([[0] * 7 + [1] * len(tokens)])
            outputs, seen = run(decoder, inputs), len(tokens)
            tokens.append(outputs.pop("next").item())
            inputs |= {name.replace("present", "past"): x for name, x in outputs.items()}
        assert tokens == model.prompt + expected


def test_whispers_first_token_has_rules_of_its_own_and_fp16_survives_any_mask(whisper):
    import torch
    import transformers

    script, (first, second, *_) = runpy.run_path(EXPORT), whisper.expected[0]
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    model.requires_grad_(False).generation_config.begin_suppress_tokens = [first, second]
    features = {"input_features": torch.tensor(whisper.sources[0]["input_features"])}
    cross = script["encode"](script["Whisper"](model), features)

    def step(tokens, mask=1):
        ids, inputs = torch.tensor([tokens]), {n: x.to(model.dtype) for n, x in cross.items()}
        inputs |= {name.replace("cross", "past"): x[:, :, :0] for name, x in inputs.items()}
        inputs |= {"input_ids": ids, "position_ids": torch.arange(len(tokens))[None]}
        inputs["attention_mask"] = torch.full_like(ids, mask)
        return script["decode"](script["Whisper"](model), inputs)

    assert step(whisper.prompt)["next"].item() not in (first, second)
    assert step([*whisper.prompt, first])["next"].item() == second
    model.half()
    assert all(x.isfinite().all() for x in step(whisper.prompt, mask=0).values())


@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_tensorrt_builds_the_graph_and_it_has_no_branch(model, name, tmp_path):
    import onnx

    pytest.importorskip("tensorrt_rtx")
    path, plan = model.folder / f"{name}.onnx", tmp_path / "model.plan"
    assert not {node.op_type for node in onnx.load(path).graph.node} & {"If", "Loop"}
    axes = {"batch": (1, 4, 4)} | model.axes | (AXES if name == "decoder" else {})
    flags = [f"--axes={axis}:{','.join(map(str, sizes))}" for axis, sizes in axes.items()]
    done = command("build", path, "-o", plan, *flags)
    assert done.returncode == 0, done.stderr
    plan.unlink()


@contextlib.contextmanager
def paused(harness):
    """Hold up all work on the dry-run device."""
    (running := harness._device.backend.memory.running).clear()
    try:
        yield
    finally:
        running.set()


async def test_callers_who_arrive_at_different_times_share_batches_and_get_transformers_tokens(
    model, harness, backend, log
):
    encoder = await harness.load(
        model.folder / "encoder.onnx", axes={"batch": (1, 1, 1)} | model.axes
    )
    decoder = await harness.load(
        model.folder / "decoder.onnx",
        axes=AXES | model.axes,
        max_batch=4,
        lanes=1,
        state={"past.*": "present.*"},
        mask="attention_mask",
        constants=["cross.*"],
    )
    texts = [list(model.prompt) for _ in model.sources]

    def step(sequence, text):
        positions = np.arange(sequence.length, len(text))[None]
        return {"input_ids": np.array([text[sequence.length :]]), "position_ids": positions}

    def under_way():
        statistics = decoder.statistics()
        return statistics.queued + statistics.running

    async def finish(sequence, text):
        options = {"feedback": {"input_ids": "next"}, "positions": "position_ids", "steps": 100}
        steps = sequence.generate(step(sequence, text), stop={"next": [model.end]}, **options)
        text += [outputs["next"].item() async for outputs in steps]

    async with contextlib.AsyncExitStack() as stack:
        callers = []
        for source, text in zip(model.sources, texts, strict=True):
            for caller in callers:  # Those who came earlier get one token further ahead.
                caller[1].append((await caller[0].infer(step(*caller)))["next"].item())
            cross = await encoder.infer(source, device_outputs=True)
            callers.append((await stack.enter_async_context(decoder.sequence(initial=cross)), text))
        async with anyio.create_task_group() as tasks:
            for caller in callers:
                tasks.start_soon(finish, *caller)
            if backend == "dry-run":  # Steps that all wait for the one lane are sure to be joined.
                with paused(harness):
                    await until(lambda: under_way() == len(callers))

    assert texts == [model.prompt + tokens for tokens in model.expected]
    assert max(decoder.statistics().batches) > 1
    assert any(len(set(batch.steps)) > 1 for batch in logged(harness, log, Stepped))
    assert harness.report().verdict != "failed"


def test_the_script_prints_what_is_said_in_each_file(whisper, backend, log, tmp_path):
    files = {tmp_path / f"{n}.wav": text for n, text in enumerate(SPOKEN)}
    for path, text in files.items():
        write_wav(path, speech(text))
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"BACKEND": backend, "LOG": str(log), "PYTHONPATH": paths}
    done = python(TRANSCRIBE, *files, cwd=whisper.folder.parent, env=variables)
    assert done.returncode == 0, done.stderr

    def words(text):
        return re.findall(r"\w+", text.lower())

    printed = [words(line) for line in done.stdout.splitlines()]
    assert printed == [words(f"{path}: {text}") for path, text in files.items()]
    assert trt_async.check(log).verdict == "passed"


@pytest.mark.parametrize(("seconds", "rate"), [(1, 44_100), (31, RATE)])
def test_the_script_refuses_audio_that_whisper_would_mishear(seconds, rate, tmp_path):
    write_wav(path := tmp_path / "disc.wav", np.zeros(seconds * rate), rate)
    with pytest.raises(SystemExit, match=r"disc\.wav must be a 16 kHz .* at most 30 seconds"):
        runpy.run_path(TRANSCRIBE)["read_wav"](str(path))


def test_the_benchmark_runs_and_checks_its_tokens():
    done = python("-m", "benchmarks.transcribing", "--dry-run", "--rounds", 1, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Staggered recordings / transformers' batch" in done.stdout
    assert "In 2 runs, no token's logit is more than 0.00" in done.stdout
