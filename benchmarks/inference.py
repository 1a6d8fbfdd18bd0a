"""Measures trt_async beside its peers and the GPU's limits: python -m benchmarks.inference.

Name any cases or groups, each as NAME, or as NAME:LOOP for just that loop. The exit status is 1 if
a case died, hung, gave a wrong answer or failed a gate. A missed target is only shown.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import runner, targets
from benchmarks.cases import engines, frames, latency, load, paging, texts, workloads
from benchmarks.runner import LOOPS

FILES = (latency, load, frames, texts, engines, paging, workloads)
CASES = {case.__name__: case for file in FILES for case in file.CASES}
ROWS = [row for file in FILES for row in file.ROWS]

GROUPS = {file.__name__.rpartition(".")[2]: [c.__name__ for c in file.CASES] for file in FILES}
GROUPS["quick"] = [
    *("arrivals:asyncio", "arrivals:trio", "neighbours:asyncio", "threads", "crowd:asyncio"),
    *("device:asyncio", "frames:asyncio", "embeddings:asyncio", "engines:asyncio"),
    "workloads:asyncio",
]
#: The loop makes no difference to these.
LOOPLESS = ("blocking", "threads", "bert_polygraphy", "twelve_bare")


def select(names, loops=LOOPS):
    """The pairs of a case and a loop that these names stand for, each once."""
    chosen = []
    for text in names:
        name, _, loop = text.partition(":")
        if (name not in CASES and name not in GROUPS) or loop not in ("", *LOOPS):
            raise ValueError(f"{text!r} is no case or group, or has no such loop")
        own = [loop] if loop else loops
        if name in GROUPS:
            chosen += select(GROUPS[name], own)
        else:
            chosen += [(CASES[name], each) for each in (LOOPS[:1] if name in LOOPLESS else own)]
    return list(dict.fromkeys(chosen))


def main():
    listing = "\n".join(f"{group}: {' '.join(names)}" for group, names in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--loop", choices=LOOPS, help="for names that give none; by default, both")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write every round's figures here, as they come")
    parser.add_argument("--logs", type=Path, help="keep each case's log in this folder")
    parser.add_argument("--to-prepare", type=float, default=runner.TO_PREPARE, metavar="SECONDS")
    parser.add_argument("--to-measure", type=float, default=runner.TO_MEASURE, metavar="SECONDS")
    arguments = parser.parse_args()
    try:
        chosen = select(arguments.cases, [arguments.loop] if arguments.loop else LOOPS)
    except ValueError as error:
        parser.error(str(error))

    def save(results):
        if arguments.json:
            arguments.json.write_text(json.dumps(results.figures))

    if arguments.logs:
        arguments.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        results = runner.measure(
            chosen,
            arguments.rounds,
            arguments.logs or folder,
            to_prepare=arguments.to_prepare,
            to_measure=arguments.to_measure,
            after_each=save,
        )
    targets.show(results.figures, ROWS)
    results.exit()


if __name__ == "__main__":
    main()
