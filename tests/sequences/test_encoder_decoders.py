"""Whisper and T5 with their published weights, against transformers' ``generate``.

``nox -s exports`` runs these, in an environment that has PyTorch.
"""

import io
import runpy
import shutil
import subprocess
import wave
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.sequences.test_voice_activity import RATE
from tests.support import command, python, reference_session

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ["torch", "transformers", "onnxscript"])),
    reason="needs PyTorch, transformers and onnxscript, as in `nox -s exports`",
)

ROOT = Path(__file__).parents[2]
EXPORT = ROOT / "examples" / "encoder_decoders" / "export.py"
WHISPER, T5 = "openai/whisper-tiny", "google-t5/t5-small"
SPOKEN = [
    "Thank you very much for your help, and I hope to see you again next week.",
    "Please open the window and close the door.",
    "I would like a cup of coffee, please.",
    "Good morning.",
]
WRITTEN = [
    "translate English to French: When the rain had stopped, the two of them walked down to the "
    "harbour, where the boats were waiting for the tide, and asked an old man whether he would "
    "take them to the island before the night came.",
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
    yield (folder := tmp_path_factory.mktemp("exports"))
    shutil.rmtree(folder)  # It is large, and pytest keeps the folders of several runs.


@pytest.fixture(scope="module")
def whisper(folder):
    import torch
    import transformers

    # In silence, the likeliest tokens are ones that transformers suppresses.
    recordings = [*map(speech, SPOKEN), np.zeros(RATE, np.float32)]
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
