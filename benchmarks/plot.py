"""Draws the figures of ``benchmarks.inference --json``. It needs matplotlib.

python -m benchmarks.plot figures.json docs/performance.png
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

PEER, OURS = "#a9b1bd", "#2f6fde"


def draw(seen, path):
    figures = {loop: {k: statistics.median(v) for k, v in of.items()} for loop, of in seen.items()}
    peer = figures["asyncio"]

    def ours(key):
        return {f"trt_async, {loop}": of[key] for loop, of in figures.items() if key in of}

    def latencies(model):
        return {"Polygraphy": peer[f"{model} polygraphy"], "bare loop": peer[f"{model} bare"]}

    rates = {name: 1e6 / latency for name, latency in latencies("resnet").items()}
    panels = {
        "Small model, µs (lower is better)": latencies("small") | ours("small"),
        "ResNet-50, one image, µs": latencies("resnet") | ours("resnet"),
        "ResNet-50, 256 callers, images/s": rates | ours("batched") | {"ceiling": peer["ceiling"]},
    }
    figure = Figure(figsize=(12, 2.6), layout="constrained")
    for axes, (title, bars) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        colours = [OURS if name.startswith("trt_async") else PEER for name in bars]
        axes.bar_label(
            axes.barh(list(bars), bars.values(), color=colours), fmt="{:,.0f}", padding=3
        )
        axes.set(title=title, xticks=[], xlim=(0, 1.25 * max(bars.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
