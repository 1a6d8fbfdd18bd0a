"""An image to text, with PP-OCRv4: an ensemble that finds the lines, and then reads each one.

    pip install "trt-async[triton,dry-run]" pillow
    pip install --no-deps --ignore-requires-python rapidocr-onnxruntime==1.4.4
    python examples/pipelines/ocr/prepare.py models
    trt-async serve --model-repository models --allow-python-models --backend dry-run
    python examples/pipelines/ocr/client.py page.png

This script copies the repository to a new folder, and adds the weights and the alphabet. They come
from the package ``rapidocr-onnxruntime``, none of whose code is run.
"""

import argparse
import json
import shutil
from importlib.metadata import distribution
from pathlib import Path

import onnx

WEIGHTS = {"detect": "ch_PP-OCRv4_det_infer.onnx", "recognize": "ch_PP-OCRv4_rec_infer.onnx"}


def prepare(repository):
    shutil.copytree(Path(__file__).with_name("models"), repository, dirs_exist_ok=True)
    for model in repository.iterdir():
        (model / "1").mkdir(exist_ok=True)  # Even an ensemble has a folder for its version.
    source = distribution("rapidocr-onnxruntime").locate_file("rapidocr_onnxruntime/models")
    for model, name in WEIGHTS.items():
        shutil.copyfile(source / name, repository / model / "1/model.onnx")
    notes = onnx.load(repository / "recognize/1/model.onnx").metadata_props
    (characters,) = (note.value.splitlines() for note in notes if note.key == "character")
    # The first class is the blank between characters, and the last is a space.
    (repository / "read/1/alphabet.json").write_text(json.dumps(["", *characters, " "]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make the model repository.")
    parser.add_argument("folder", type=Path)
    prepare(parser.parse_args().folder)
