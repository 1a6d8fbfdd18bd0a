"""An app's routes as FastAPI's own. FastAPI runs no dependency for an app that it mounts."""

import contextlib
from collections.abc import Awaitable, Callable

from fastapi import APIRouter
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trt_async.serving.http.routes import ROUTES


def api_router(app: ASGIApp) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path, (methods, name) in ROUTES.items():
        router.add_api_route(path, _endpoint(app, path), methods=list(methods), name=name)
    return router


def _endpoint(app: ASGIApp, path: str) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return _Forwarded(app, path.format_map(request.path_params), request)

    return endpoint


class _Forwarded(Response):
    """Whatever the app answers to the request, given its path without the router's prefix."""

    def __init__(self, app: ASGIApp, path: str, request: Request) -> None:
        super().__init__()
        self._app = app
        self._path = path
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The request's stream repeats a body that a dependency has read, as to check a signature.
        stream, more = self._request.stream(), True

        async def receive_again() -> Message:
            nonlocal more
            if not more:
                return await receive()
            try:
                chunk = await anext(stream, None)
            except ClientDisconnect:
                return {"type": "http.disconnect"}
            more = chunk is not None
            return {"type": "http.request", "body": chunk or b"", "more_body": more}

        async with contextlib.aclosing(stream):
            await self._app({**scope, "path": self._path, "root_path": ""}, receive_again, send)
        if self.background is not None:
            await self.background()
