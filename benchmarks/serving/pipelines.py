"""The Python models and the ensembles, whose files are the same for both servers."""

import io
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.serving import payloads
from benchmarks.serving.models import MODELS, configuration, declaration, samples, stand_in

STAGES = Path(__file__).with_name("stages")
ECHO, ECHO_INSTANCES = "py_echo", 3


class Ensemble(NamedTuple):
    """A Python model, an engine and another Python model. Each has the tensors x and y."""

    first: str  # This is its file in ``STAGES``, and its name.
    engine: str
    last: str
    instances: tuple[int, int]  # Of the first, and of the last.
    again: str | None = None  # The last takes the engine's input too, under this name.


ENSEMBLES = {
    "py_embed": Ensemble("tokenize", "minilm", "pool", (3, 3), again="ids"),
    "py_classify": Ensemble("decode", "resnet50", "rank", (6, 2)),
}
PIPELINES = (ECHO, *ENSEMBLES)


def engines(names):
    """Those that it takes to serve these models."""
    needed = {ENSEMBLES[name].engine if name in ENSEMBLES else name for name in names}
    return sorted(needed - {ECHO})


def install(name, add):
    """All but its engine. ``add`` takes a name and a configuration, and gives a folder to fill."""

    def python(model, source, instances, config):
        group = f"instance_group {{ kind: KIND_CPU count: {instances} }}"
        folder = add(model, f'backend: "python" {group} {config}')
        shutil.copy(STAGES / f"{source}.py", folder / "model.py")
        if source == "tokenize":
            (folder / "tokenizer.json").write_text(payloads.tokenizer())

    if name == ECHO:
        python(name, "echo", ECHO_INSTANCES, configuration(MODELS[name]))
        return
    first, engine, last, instances, again = ENSEMBLES[name]
    whole, middle = MODELS[name], MODELS[engine]
    more = declaration("input", again, middle.x) if again else ""
    python(first, first, instances[0], configuration(whole._replace(y=middle.x)))
    python(last, last, instances[1], configuration(whole._replace(x=middle.y)) + more)
    steps = _step(first, "before", x="x") + _step(engine, "after", x="before")
    steps += _step(last, "y", x="after", **({again: "before"} if again else {}))
    scheduling = f"ensemble_scheduling {{ {steps} }}"
    add(name, f'platform: "ensemble" {configuration(whole, scheduling)}')


def _step(model, y, **inputs):
    maps = "".join(f'input_map {{ key: "{k}" value: "{v}" }} ' for k, v in inputs.items())
    maps += f'output_map {{ key: "y" value: "{y}" }}'
    return f'step {{ model_name: "{model}" model_version: -1 {maps} }}\n'


def stand_in_answers(name):
    """The right answer to each sample on a dry run, from none of the stages' code."""
    if name in ENSEMBLES:
        answer = _embedding if name == "py_embed" else _best_five
        return [answer(x.item())[None].astype(np.float32) for x in samples(name)]
    return [x if name == ECHO else stand_in(name, x) for x in samples(name)]


def _embedding(text):
    ids = [payloads.TOKENS[word] for word in ("[CLS]", *text.decode().lower().split(), "[SEP]")]
    mean = stand_in("minilm", np.array([ids]))[0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def _best_five(file):
    from PIL import Image

    pixels = np.asarray(Image.open(io.BytesIO(file)))[16:-16, 16:-16] / 255
    image = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    scores = stand_in("resnet50", image.transpose(2, 0, 1)[None])[0]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[:5]
    return np.array([scores[best], best])
