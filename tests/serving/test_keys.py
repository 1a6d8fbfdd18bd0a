"""The files of ``--tls-cert``, ``--tls-key`` and ``--api-key-file``."""

import codecs
import shutil
import subprocess
import traceback

import pytest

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
