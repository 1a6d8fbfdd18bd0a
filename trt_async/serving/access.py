"""Who may use the server: TLS, and a bearer key. Both transports apply the same rule."""

import hmac

from msgspec import Struct

from trt_async.errors import Error


class Unauthorized(Error):
    """The request lacks the server's key."""


class Access(Struct, frozen=True):
    certificate: str | None = None  # The path of a PEM chain. With None there is no TLS.
    private_key: str | None = None  # The path of its key.
    api_key: bytes | None = None

    def __repr__(self) -> str:
        return "<Access>"  # A traceback may show a frame's variables.

    def check(self, authorization: bytes | None) -> None:
        """Take a request's ``Authorization`` header. Health checks are not to be put to this."""
        if self.api_key is not None:
            scheme, _, key = (authorization or b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self.api_key):
                raise Unauthorized("this server needs its key, as 'Authorization: Bearer KEY'")


OPEN = Access()
