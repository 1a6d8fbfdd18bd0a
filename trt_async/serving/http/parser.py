"""From a connection's bytes to its requests. No I/O.

httptools decides where each message ends. This bounds the parts of a message that are not its body,
and refuses any framing that a proxy in front of us might read in another way.
"""

from collections import deque
from functools import partial
from types import SimpleNamespace
from urllib.parse import unquote

import httptools
from msgspec import Struct

from trt_async.errors import InvalidInput

LONGEST_HEAD = 64 << 10  # It also applies to trailers, and to the line that begins a chunk.
MOST_FIELDS = 256
_MOST_CHUNKS = 64
_END = object()


class Request(Struct, gc=False):
    method: str
    path: str
    fields: list[tuple[bytes, bytes]]
    keep_alive: bool
    is_modern: bool  # It is HTTP/1.1, and not 1.0.
    expects_continue: bool
    length: int  # Its Content-Length, or 0 if it has none.
    missing: int  # The bytes of that which are still to come.
    chunks: list[bytes] | None  # The body that has come and is not yet taken. None discards it.
    complete: bool = False


class Parser:
    """A request joins ``requests`` when its head has come, and its user removes it.

    After bytes that are not HTTP, ``error`` says why, and all further bytes are ignored.
    """

    def __init__(self) -> None:
        self.requests: deque[Request] = deque()
        self.error: str | None = None
        self.is_between_requests = True
        self._parser = httptools.HttpRequestParser(self)
        self._request: Request | None = None  # The one whose body is arriving.
        self._target = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._unusual = False  # It has one of the fields that ``_check`` looks at.
        self._length = 0
        self._overhead = 0  # Bytes since the last that ended a head or belonged to a body.
        self._without_upgrade = b""
        self._last_target, self._last_path = b"", ""  # A connection mostly asks for one path.

    def feed(self, data: bytes | memoryview) -> None:
        while self.error is None:
            self._overhead += len(data)
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                # We decline, but httptools has skipped the body and would take it for a request.
                data = self._without_upgrade + data[upgrade.args[0] :]
                self._parser = httptools.HttpRequestParser(self)
                continue
            except httptools.HttpParserError as error:
                self.error = str(error.__context__ or error)
            else:
                if self._overhead > LONGEST_HEAD:
                    self.error = f"its headers are over {LONGEST_HEAD} bytes"
            return

    def stop(self) -> None:
        """Forget the requests so far, and ignore all further bytes."""
        self.error, self.is_between_requests = "the connection is closing", False
        self.requests.clear()

    def close(self) -> None:
        """Free everything now. httptools refers back to us, so that would wait for a collection."""
        self.stop()
        del self._parser

    # httptools calls the rest.

    def on_message_begin(self) -> None:
        self.is_between_requests = False

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self._fields.append((name, value))
        if name == b"content-length":  # httptools has checked it, and allows only one.
            self._length = int(value)
        elif name in {b"transfer-encoding", b"expect"}:
            self._unusual = True
        if len(self._fields) > MOST_FIELDS:
            raise InvalidInput(f"it has over {MOST_FIELDS} headers")

    def on_headers_complete(self) -> None:
        parser, target, fields = self._parser, self._target, self._fields
        self._fields, self._overhead = [], 0  # Any trailers go in the new list, and are ignored.
        if parser.should_upgrade():
            self._without_upgrade = self._decline_upgrade(fields)
            return
        if target != self._last_target:
            self._last_target, self._last_path = target, _path_of(target)
        self._request = Request(
            parser.get_method().decode(),
            self._last_path,
            fields,
            parser.should_keep_alive(),
            modern := parser.get_http_version() == "1.1",
            self._unusual and self._check(fields, modern),
            self._length,
            self._length,
            [],
        )
        self.requests.append(self._request)

    def on_body(self, chunk: bytes) -> None:
        request, self._overhead = self._request, 0
        assert request is not None
        if request.missing:
            request.missing -= len(chunk)
        if (chunks := request.chunks) is not None:
            chunks.append(chunk)
            if len(chunks) > _MOST_CHUNKS:  # Tiny chunks would take many times their size.
                chunks[:] = [b"".join(chunks)]

    def on_message_complete(self) -> None:
        if self._request is not None:
            self._request.complete = True
        self._request, self._target, self._unusual = None, b"", False
        self._length = self._overhead = 0
        self.is_between_requests = True
        self._fields.clear()

    def _check(self, fields: list[tuple[bytes, bytes]], modern: bool) -> bool:
        """Refuse doubtful framing, and return whether the client waits for ``100 Continue``."""
        codings = [value.strip().lower() for name, value in fields if name == b"transfer-encoding"]
        if codings and (codings != [b"chunked"] or not modern):
            raise InvalidInput("Transfer-Encoding can only be 'chunked', and needs HTTP/1.1")
        return modern and dict(fields).get(b"expect", b"").strip().lower() == b"100-continue"

    def _decline_upgrade(self, fields: list[tuple[bytes, bytes]]) -> bytes:
        """The head that has just been read, as it would be without the offer."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            raise InvalidInput("this server is not a proxy")
        lines = [b"%b: %b\r\n" % field for field in fields if field[0] != b"upgrade"]
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, b"".join(lines))


class Framer:
    """For a head that a ``Parser`` has accepted before. httptools then runs none of our code."""

    def __init__(self) -> None:
        self._seen: list[object] = []
        self._restart()

    def body_of(self, data: bytes) -> bytes | None:
        """None unless these bytes are one whole request, and no more."""
        seen = self._seen
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            seen.clear()
        if len(seen) != 3 or seen[2] is not _END or type(body := seen[1]) is not bytes:
            self._restart()
            return None
        seen.clear()
        return body

    def _restart(self) -> None:
        note = self._seen.append
        begin, end = partial(note, None), partial(note, _END)
        callbacks = SimpleNamespace(on_message_begin=begin, on_body=note, on_message_complete=end)
        self._parser = httptools.HttpRequestParser(callbacks)
        self._seen.clear()


def _path_of(target: bytes) -> str:
    try:
        path = httptools.parse_url(target).path or b"/"
    except httptools.HttpParserInvalidURLError:  # Its message would quote the query.
        raise InvalidInput("its target is not a URL") from None
    return unquote(path.decode("latin-1"))
