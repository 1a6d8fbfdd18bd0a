"""Real Triton's answers to the script. To renew them: ``python -m tests.triton.record``."""

import json
import tempfile
from contextlib import closing
from pathlib import Path

from tests.triton import servers
from tests.triton.clients import Client

FILE = Path(__file__).with_name("record.json")


def read():
    return json.loads(FILE.read_text())


def main():
    with tempfile.TemporaryDirectory() as folder, servers.triton(Path(folder)) as server:
        with closing(Client(server, "http")) as client:
            version = client.get("server_metadata")["version"]
        record = {"Triton": version} | server.run_script()
    lines = (f"{json.dumps(k)}: {json.dumps(v, sort_keys=True)}" for k, v in record.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
