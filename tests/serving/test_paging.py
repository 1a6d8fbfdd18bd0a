"""A repository whose models do not all fit, on a real server with the dry-run backend."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trt_async
from tests import models
from tests.serving.processes import started
from tests.serving.support import as_json, fetch

WEIGHTS = 2 << 20


def add(repository, name, version, number):
    (folder := repository / name / str(version)).mkdir(parents=True)
    (folder.parent / "config.pbtxt").write_text("max_batch_size: 4")
    models.heavy(folder, number, WEIGHTS, "model.onnx")


@pytest.mark.parametrize("workers", [0, 2])
def test_it_starts_and_serves_and_a_new_version_needs_no_room_beside_the_old(
    tmp_path, log, workers
):
    repository, names, over = tmp_path / "models", "abcd", []
    for number, name in enumerate(names):
        add(repository, name, 1, number)

    def added_by(name, seed=0):
        x = models.rows(1 + seed % 4, seed)
        answer = fetch(server.port, f"/v2/models/{name}/infer", as_json(x))
        y = np.reshape(json.loads(answer.body)["outputs"][0]["data"], x.shape)
        (number,) = np.unique(np.round(y - x, 4))
        return number

    def client(seed):
        seen = set()
        while len(seen) < len(names) or not over:
            name = names[(seed := seed + 1) % len(names)]
            seen.add((name, added_by(name, seed)))
            assert fetch(server.port, f"/v2/models/{name}/ready").status == 200
        return seen

    flags = [f"--model-repository={repository}", "--model-control-mode=explicit", "--load-model=*"]
    flags += [f"--memory-limit={int(1.9 * WEIGHTS)}", f"--workers={workers}", f"--log={log}"]
    with (
        started(*flags, "--grpc-port=0", "--metrics-port=0") as server,
        ThreadPoolExecutor(6) as threads,
    ):
        clients = [threads.submit(client, seed) for seed in range(6)]
        try:
            add(repository, "a", 2, 9)
            shutil.rmtree(repository / "a" / "1")
            assert fetch(server.port, "/v2/repository/models/a/load", b"").status == 200
        finally:
            over.append(True)
        seen = set().union(*(each.result() for each in clients))
        assert seen | {("a", 0), ("a", 9)} == {("a", 0), ("a", 9), ("b", 1), ("c", 2), ("d", 3)}
        assert (added_by("a"), added_by("b")) == (9, 1)
        assert [server.metric(f'trt_async_resident{{model="{n}"}}') for n in names] == [0, 1, 0, 0]
        assert all(server.metric(f'trt_async_page_ins_total{{model="{n}"}}') for n in names)
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert trt_async.check(log).runs[0].gates["ledger"].checks["paging"] == "passed"
