"""The files of ``--tls-cert``, ``--tls-key`` and ``--api-key-file``."""

import codecs
import shutil
import ssl
import subprocess
import traceback
from contextlib import closing
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from tests import models
from tests.serving.processes import started
from tests.serving.support import answer_on, as_json
from trt_async import InvalidInput
from trt_async.cli.serve_access import read_access

KEY = b"s3cr3t-k3y"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("tls")
    for line in (
        "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out key",
        "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out other",
        "genpkey -algorithm ED25519 -out foreign",
        "pkey -in key -aes256 -passout pass:word -out encrypted",
        "req -x509 -key key -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -out cert",
    ):
        subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)
    key = (folder / "key").read_bytes()
    (folder / "empty").write_bytes(b"\n")
    (folder / "marked").write_bytes(codecs.BOM_UTF8 + key)
    (folder / "damaged").write_bytes(key[:40] + key[60:])
    for name in ("cert", "key"):
        (folder / f"{name}-crlf").write_bytes((folder / name).read_bytes().replace(b"\n", b"\r\n"))
    return folder


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        ("cert", None, "must be given together"),
        ("none", "key", "cannot read the file of --tls-cert: No such file"),
        ("cert", "none", "cannot read the file of --tls-key: No such file"),
        ("key", "cert", "--tls-cert: .* holds no certificate"),
        ("cert", "cert", "--tls-key: .* holds no private key"),
        ("cert", "empty", "--tls-key: .* is empty"),
        ("cert", "other", "does not match the first certificate"),
        ("cert", "foreign", "does not match the first certificate"),
        ("cert", "encrypted", "is encrypted"),
        ("cert", "marked", "begins with a byte order mark"),
        ("cert", "damaged", "cannot use .* for TLS"),
    ],
)
def test_a_bad_certificate_or_key_is_refused_with_its_cause(pems, certificate, key, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_access(pems / certificate, key and pems / key, None)


@pytest.mark.parametrize("data", [KEY, KEY + b"\n", codecs.BOM_UTF8 + KEY + b"\r\n\r\n"])
def test_an_editors_additions_are_no_part_of_the_key(tmp_path, data):
    (file := tmp_path / "key").write_bytes(data)
    assert read_access(None, None, file).api_key == KEY


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b"\r\n", "is empty"),
        (KEY.decode().encode("utf-16"), "UTF-16"),
        (KEY + b"\n" + KEY, "more than one line"),
        (b"Bearer " + KEY, "has a space"),
        (KEY + "\u00e9".encode(), "printable ASCII"),
        (KEY * 500, "longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_api_key_is_refused_and_never_quoted(tmp_path, data, cause):
    file = tmp_path / (KEY.decode() if data is None else "key")  # The key, in place of a path.
    if data is not None:
        file.write_bytes(data)
    with pytest.raises(InvalidInput, match=cause) as refusal:
        read_access(None, None, file)
    assert KEY.decode() not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_real_server_speaks_tls_wants_its_key_and_never_shows_it(pems, double, log, workers):
    grpcclient = pytest.importorskip("tritonclient.grpc")
    (file := double.with_name("api-key")).write_bytes(codecs.BOM_UTF8 + KEY + b"\r\n")
    flags = [
        "--tls-cert",
        pems / "cert-crlf",
        "--tls-key",
        pems / "key-crlf",
        "--api-key-file",
        file,
    ]
    flags += ["--max-batch=2", "--grpc-port=0", "--metrics-port=0", f"--workers={workers}"]
    trust, x = ssl.create_default_context(cafile=pems / "cert"), models.rows(1)
    right, wrong = ({"authorization": f"Bearer {KEY.decode()}{more}"} for more in ("", "?"))

    def status(port, path, body=None, **headers):
        with closing(HTTPSConnection("127.0.0.1", port, timeout=60, context=trust)) as connection:
            connection.request("POST" if body else "GET", path, body, headers)
            return answer_on(connection).status

    with started(f"m={double}", *flags, "--log", log, "--log-verbose=1") as server:
        assert status(server.port, "/v2/health/ready") == 200
        for port, *call in (
            (server.port, "/v2/models/m/infer", as_json(x)),
            (server.metrics_port, "/metrics"),
        ):
            assert [status(port, *call, **each) for each in ({}, wrong, right)] == [401, 401, 200]

        address = f"127.0.0.1:{server.grpc_port}"
        with grpcclient.InferenceServerClient(address, False, True, pems / "cert") as client:
            inputs = [grpcclient.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]
            assert client.is_server_ready()
            with pytest.raises(grpcclient.InferenceServerException, match="UNAUTHENTICATED"):
                client.infer("m", inputs, headers=wrong)
            assert (client.infer("m", inputs, headers=right).as_numpy("y") == 2 * x).all()

        family = [server.process.pid, *server.front_ends()]
        seen = [
            Path(f"/proc/{pid}/{f}").read_bytes() for pid in family for f in ("cmdline", "environ")
        ]
        server.process.terminate()
        said, events = server.process.communicate(timeout=60)
    assert "trt.server.rollout" in events
    assert KEY not in b"".join([*seen, said.encode(), events.encode(), log.read_bytes()])
