"""From ``--tls-cert``, ``--tls-key`` and ``--api-key-file`` to who may use the server.

No error here quotes a key's file. Nor does one quote the path of a key that cannot be read, since
that "path" may be the key itself, given by mistake.
"""

import codecs
import ssl
from pathlib import Path
from typing import NoReturn

from trt_async.errors import InvalidInput
from trt_async.serving.access import Access

_LONGEST_KEY = 4096  # It has to fit in a header.
_LONGEST_FILE = 1 << 20


def read_access(certificate: Path | None, private_key: Path | None, key: Path | None) -> Access:
    api_key = None if key is None else _api_key(key)
    if certificate is None and private_key is None:
        return Access(api_key=api_key)
    if certificate is None or private_key is None:
        raise InvalidInput("--tls-cert and --tls-key must be given together")
    _check_pem("--tls-cert", certificate, "CERTIFICATE")
    _check_pem("--tls-key", private_key, "PRIVATE KEY")
    _check_pair(certificate, private_key)
    # Links are not resolved, since Kubernetes renews a Secret by pointing them somewhere else.
    return Access(str(certificate.absolute()), str(private_key.absolute()), api_key)


def _read(flag: str, path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_LONGEST_FILE)
    except OSError as error:
        raise InvalidInput(f"cannot read the file of {flag}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidInput(f"{flag}: {path} is in UTF-16. Save it as UTF-8.")
    if not data.removeprefix(codecs.BOM_UTF8).strip():
        raise InvalidInput(f"{flag}: {path} is empty")
    return data


def _api_key(path: Path) -> bytes:
    """An editor's byte order mark and line ending are no part of the key."""
    key = _read("--api-key-file", path).removeprefix(codecs.BOM_UTF8).strip()
    if len(key.splitlines()) > 1:
        fault = "has more than one line, and there is only one key"
    elif not all(0x21 <= byte <= 0x7E for byte in key):
        fault = "has a space, or something other than printable ASCII, which a header cannot carry"
    elif len(key) > _LONGEST_KEY:
        fault = f"is longer than {_LONGEST_KEY:,} characters"
    else:
        return key
    raise InvalidInput(f"--api-key-file: {path} {fault}")


def _check_pem(flag: str, path: Path, label: str) -> None:
    data = _read(flag, path)
    if not path.is_file():
        fault = "is not a plain file, and each of the server's processes must read it"
    elif data.startswith(codecs.BOM_UTF8):  # OpenSSL skips one, but gRPC's BoringSSL does not.
        fault = "begins with a byte order mark. Save it without one."
    elif f"{label}-----".encode() not in data:
        fault = f"holds no {label.lower()} in PEM form"
    else:
        return
    raise InvalidInput(f"{flag}: {path} {fault}")


def _check_pair(certificate: Path, private_key: Path) -> None:
    def no_password() -> NoReturn:  # OpenSSL would otherwise ask for it on the terminal.
        raise InvalidInput(f"--tls-key: {private_key} is encrypted. `openssl pkey` can decrypt it.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, private_key, no_password)
    except ssl.SSLError as error:
        # If the two are not even of one algorithm, OpenSSL finds no certificate for the key.
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InvalidInput(
                f"--tls-key: {private_key} does not match the first certificate in {certificate}"
            ) from None
        cause = (error.reason or "one of them is damaged").lower().replace("_", " ")
        raise InvalidInput(f"cannot use {certificate} and {private_key} for TLS: {cause}") from None
