"""The example repositories, prepared and served as their instructions say, with real weights."""

import io
import re
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import trt_async
from tests.serving.support import running
from tests.support import minilm_embeddings, python

grpc = pytest.importorskip("tritonclient.grpc")

EXAMPLES = Path(__file__).parents[2] / "examples" / "pipelines"
LINES = ["Invoice 2048", "Three green teapots", "Total: 97.50", "Thank you", "Come again"]


@contextmanager
def served(example, folder):
    """The address for gRPC. The log must pass once the server has stopped."""
    prepared = python(EXAMPLES / example / "prepare.py", folder / "models")
    assert prepared.returncode == 0, prepared.stderr
    command = ["-m", "trt_async", "serve", "--model-repository", folder / "models"]
    command += ["--allow-python-models", "--backend=dry-run", "--port=0", "--grpc-port=0"]
    with running(*command, "--log", folder / "run.jsonl", stdout=subprocess.PIPE) as process:
        yield re.search(r"gRPC at ([\d.:]+)", process.stdout.readline())[1]
    assert (process.returncode, trt_async.check(folder / "run.jsonl").verdict) == (0, "passed")


def refusal(call, *arguments):
    with pytest.raises(grpc.InferenceServerException) as caught:
        call(*arguments)
    assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"
    return caught.value.message()


def test_texts_get_the_embeddings_of_the_unpadded_model(tmp_path):
    pytest.importorskip("tokenizers")
    embed = runpy.run_path(EXAMPLES / "embed/client.py")["embed"]
    texts = ["", "Café ☕ 東京", "word " * 500, *("A cat" + " on a mat" * n for n in range(13))]
    expected = minilm_embeddings(texts)
    asked = ["A cat sits on the mat.", "A kitten naps on a rug.", "Interest rates rose."]
    with served("embed", tmp_path) as address, grpc.InferenceServerClient(address) as client:
        with ThreadPoolExecutor(8) as threads:
            alone = list(threads.map(lambda text: embed(client, [text])[0], texts))
        together = embed(client, texts[:4])
        assert "utf-8" in refusal(embed, client, [b"\xff"])
        printed = python(EXAMPLES / "embed/client.py", "--server", address, *asked)
    np.testing.assert_allclose(alone, expected, atol=1e-4)
    np.testing.assert_allclose(together, expected[:4], atol=1e-4)
    same, kitten, rates = (float(line.split()[0]) for line in printed.stdout.splitlines())
    assert same == 1 > kitten > rates + 0.3


def page(lines, kind):
    """A file with the lines drawn on it, and the box of each. The last two share a row."""
    from PIL import Image, ImageDraw, ImageFont

    image, file = Image.new("RGB", (900, 500), "ivory"), io.BytesIO()
    draw, font, boxes = ImageDraw.Draw(image), ImageFont.load_default(40), []
    places = [(60, 40), (120, 150), (60, 260), (60, 390), (560, 390)]
    for line, place in zip(lines, places, strict=False):
        draw.text(place, line, "navy", font)
        boxes.append(draw.textbbox(place, line, font))
    image.save(file, kind)
    return file.getvalue(), boxes


@pytest.mark.skipif(not find_spec("rapidocr_onnxruntime"), reason="needs rapidocr-onnxruntime")
def test_the_text_that_was_drawn_on_an_image_comes_back(tmp_path):
    read = runpy.run_path(EXAMPLES / "ocr/client.py")["read"]
    file, boxes = page(LINES, "PNG")
    (tmp_path / "page.jpg").write_bytes(page(LINES[:1], "JPEG")[0])
    with served("ocr", tmp_path) as address, grpc.InferenceServerClient(address) as client:
        found = read(client, file)
        assert read(client, page([], "PNG")[0]) == []
        assert "PNG or a JPEG" in refusal(read, client, file[:100])
        printed = python(EXAMPLES / "ocr/client.py", "--server", address, tmp_path / "page.jpg")
    assert [line for _, line in found] == LINES
    np.testing.assert_allclose([box for box, _ in found], boxes, atol=15)
    assert printed.stdout.endswith(f"] {LINES[0]}\n")
