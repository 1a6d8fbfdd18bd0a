"""Text to embeddings: an ensemble of a tokeniser, all-MiniLM-L6-v2 and a mean over the tokens.

    pip install "trt-async[triton,dry-run]" huggingface-hub "tokenizers>=1"
    python examples/pipelines/embed/prepare.py models
    trt-async serve --model-repository models --allow-python-models --backend dry-run
    python examples/pipelines/embed/client.py "A cat sits on the mat." "A kitten naps on a rug."

This script copies the repository to a new folder, and adds the weights and the vocabulary.
"""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

SOURCE = "Xenova/all-MiniLM-L6-v2"
FILES = {"onnx/model.onnx": "minilm/1/model.onnx", "tokenizer.json": "tokenize/1/tokenizer.json"}


def prepare(repository):
    shutil.copytree(Path(__file__).with_name("models"), repository, dirs_exist_ok=True)
    for model in repository.iterdir():
        (model / "1").mkdir(exist_ok=True)  # Even an ensemble has a folder for its version.
    for name, place in FILES.items():
        shutil.copyfile(hf_hub_download(SOURCE, name), repository / place)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make the model repository.")
    parser.add_argument("folder", type=Path)
    prepare(parser.parse_args().folder)
