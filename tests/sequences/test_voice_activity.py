"""The voice activity example, against the same model run on one stream at a time."""

import os
import re
import runpy
import subprocess
import sys
import wave
from importlib.util import find_spec
from pathlib import Path

import anyio
import numpy as np
import pytest

import trt_async
from tests.support import python, reference_session
from trt_async.events import Stepped

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "voice_activity.py"
RATE = 16_000
VOWELS = np.array([[730, 1090, 2440], [270, 2290, 3010], [530, 1840, 2480], [570, 840, 2410]])
SILERO = Path("data", "silero_vad_16k_op15.onnx")


def babble(random):
    """A second of syllables: the harmonics of a wandering pitch, through three moving formants."""
    t, knots = np.arange(RATE) / RATE, np.linspace(0, 1, 6)
    pitch = np.interp(t, knots, random.uniform(100, 150, len(knots)))
    harmonics = np.arange(1, 36)[:, None]
    waves = np.exp(2j * np.pi * harmonics * pitch.cumsum() / RATE) / harmonics
    for track in random.choice(VOWELS, len(knots)).T:
        formant = np.interp(t, knots, track)
        waves /= 1 - (ratio := harmonics * pitch / formant) ** 2 + 90j * ratio / formant
    sound = waves.real.sum(0) * (0.2 + np.sin(5 * np.pi * t) ** 2)
    return 0.5 * sound / np.abs(sound).max()


def recording(seconds, starts, seed):
    """Faint noise, with a second of speech from each start."""
    random = np.random.default_rng(seed)
    audio = random.normal(0, 0.001, int(seconds * RATE))
    for start in starts:
        audio[int(start * RATE) :][:RATE] += babble(random)
    return audio.astype(np.float32)


def alone(session, audio):
    """As the package's own wrapper does it."""
    state, window, found = np.zeros((2, 1, 128), "f"), np.zeros(576, "f"), []
    for chunk in np.pad(audio, (0, -len(audio) % 512)).reshape(-1, 512):
        window = np.concatenate([window[-64:], chunk])
        inputs = {"input": window[None], "state": state, "sr": np.array(RATE)}
        probability, state = session.run(["output", "stateN"], inputs)
        found.append(probability.item())
    return np.array(found)


def write_wav(path, audio, rate=RATE):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((audio * 2**15).astype(np.int16).tobytes())


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """A folder with silero-vad in it. The wheel is only unpacked, and none of its code is run."""
    folder = tmp_path_factory.mktemp("packages")
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
    options = ["--no-deps", "--only-binary", ":all:", "--target", folder]
    done = subprocess.run([*install, *options, "silero-vad==6.3"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def silero(backend, request):
    """The model's file. It is not fetched for a GPU, whose host may have no network."""
    if path := os.getenv("TRT_ASYNC_TEST_SILERO"):
        return path
    if package := find_spec("silero_vad"):
        return Path(package.origin).parent / SILERO
    if backend == "tensorrt":
        pytest.skip(f"needs silero-vad, or its {SILERO.name} in TRT_ASYNC_TEST_SILERO")
    return request.getfixturevalue("packages") / "silero_vad" / SILERO


def test_audio_streams_share_batches_and_each_gets_what_it_would_alone(
    silero, backend, log, monkeypatch
):
    monkeypatch.setenv("BACKEND", backend)
    monkeypatch.setenv("LOG", str(log))
    streams = {seed: recording(2 + seed / 10, [0.2 + seed / 8], seed) for seed in range(10)}
    found = anyio.run(runpy.run_path(SCRIPT)["detect"], silero, streams)

    if backend == "dry-run":
        session, tolerance = reference_session(silero), 1e-4
    else:  # A GPU may multiply in TF32, and its host need not have ONNX Runtime.
        from onnx.reference import ReferenceEvaluator

        session, tolerance = ReferenceEvaluator(str(silero)), 0.02
    for seed, audio in streams.items():
        expected = alone(session, audio)
        assert min((expected > 0.9).sum(), (expected < 0.1).sum()) > 10, "speech and silence"
        np.testing.assert_allclose(found[seed], expected, atol=tolerance, strict=True)
    steps = sum(map(len, found.values()))
    assert sum(isinstance(event, Stepped) for event in trt_async.read(log)) < 0.75 * steps
    report = trt_async.check(log)
    assert (report.verdict, report.requests.answered) == ("passed", steps)


def test_the_voice_script_prints_when_each_file_has_speech(packages, tmp_path):
    files = {"twice.wav": (3.5, [0.5, 2.5]), "once.wav": (2, [0.25]), "quiet.wav": (1, [])}
    files["empty.wav"] = (0, [])
    for name, (seconds, starts) in files.items():
        write_wav(tmp_path / name, recording(seconds, starts, 0))
    path = os.pathsep.join([str(packages), str(ROOT)])
    variables = os.environ | {"BACKEND": "dry-run", "PYTHONPATH": path}
    done = python(SCRIPT, *files, cwd=tmp_path, env=variables)
    assert done.returncode == 0, done.stderr
    printed = dict(line.split(": ") for line in done.stdout.splitlines())
    assert (list(printed), printed["quiet.wav"]) == (list(files), "no speech")
    for name, (_, starts) in files.items():
        times = [float(time) for time in re.findall(r"[\d.]+", printed[name])]
        assert times == pytest.approx([s + end for s in starts for end in (0, 1)], abs=0.15)


def test_the_voice_script_refuses_audio_at_another_rate(tmp_path):
    write_wav(path := tmp_path / "disc.wav", np.zeros(100), 44_100)
    with pytest.raises(SystemExit, match=r"disc\.wav must be a 16 kHz"):
        runpy.run_path(SCRIPT)["read_wav"](str(path))
