"""Runs the Ray example. Ray listens on every address, so this needs a namespace of its own."""

import fcntl
import os
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests import models
from tests.serving.support import as_json, fetch

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def main(model, logs, scratch):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this network namespace has more than loopback")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

    # With statistics off, Ray still asks the clouds' metadata services where it is, unless this
    # file tells it. And unless it is kept to one machine, it looks for a route to the internet.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ.update(
        HOME=scratch, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
    )

    import ray
    from ray import serve

    from examples.serving.ray_serve import build

    ray.init(
        address="local",
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _temp_dir=scratch,
    )
    try:
        serve.run(build({"model": model, "logs": logs, "backend": "dry-run"}))

        def ask(seed):
            x = models.rows(1, seed)
            answer = fetch(8000, "/v2/models/model/infer", as_json(x, id=str(seed)))
            np.testing.assert_array_equal(answer.y, 2 * x)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(ask, range(100)))
        serve.shutdown()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
