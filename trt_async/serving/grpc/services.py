"""The handlers of the inference service and the health service.

Each is registered as taking a stream, which is the same on the wire. Otherwise gRPC would wait for
the request before calling it, with no deadline and outside the budget.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal

import grpc
from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from trt_async.errors import Error
from trt_async.serving.grpc import messages
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.calls import ROUND, Calls
from trt_async.serving.grpc.methods import METHODS, Method
from trt_async.serving.grpc.statuses import Unsupported, status_of
from trt_async.serving.grpc.streams import Stream
from trt_async.serving.interface import Models, TooLarge
from trt_async.serving.protocol import MAX_ENVELOPE
from trt_async.serving.refusal_counts import count_refusal
from trt_async.serving.trace_context import trace_headers

_INFERENCE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]


class _Otherwise(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Handles any method. gRPC would refuse an unknown one unseen, and its bytes with it."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler

    def service(self, details: object) -> Any:
        return self._handler


class Services:
    def __init__(self, models: Models, calls: Calls) -> None:
        self._models = models
        self._calls = calls

    def handlers(self) -> list[Any]:
        inference = {
            name: self._unary(partial(self._respond, name, method))
            for name, method in METHODS.items()
        }
        inference["ModelInfer"] = self._unary(self._infer, infers=True)
        inference["ModelStreamInfer"] = self._streaming(self._infer_stream, infers=True)
        health = {"Check": self._unary(self._check), "Watch": self._streaming(self._watch)}
        return [
            grpc.method_handlers_generic_handler(_INFERENCE.full_name, inference),
            grpc.method_handlers_generic_handler(_HEALTH.full_name, health),
            _Otherwise(self._unary(self._unknown)),
        ]

    def _admit(self, context: Any, kind: Literal["calls", "streams"], infers: bool) -> Call:
        try:
            return self._calls.admit(context, kind)
        except Error as error:
            if infers:
                count_refusal(self._models.refused, error)
            raise

    def _unary(self, respond: Callable[[Call], Awaitable[bytes]], *, infers: bool = False) -> Any:
        async def handle(requests: object, context: Any) -> bytes | None:
            try:
                call = self._admit(context, "calls", infers)
                response = await respond(call)
            except Error as error:
                status = status_of(error)
            else:
                call.give_back(call.held)
                call.charge(len(response))
                call.enter("writing")
                return response
            if not context.done():  # Else it was interrupted.
                # This is outside the except clause, whose traceback would keep the request alive.
                await context.abort(*status)
            return None

        return grpc.stream_unary_rpc_method_handler(handle)

    def _streaming(
        self, converse: Callable[[Call], Awaitable[None]], *, infers: bool = False
    ) -> Any:
        async def handle(requests: object, context: Any) -> None:
            try:
                await converse(self._admit(context, "streams", infers))
            except Error as error:
                code, details = status_of(error)
                context.set_code(code)
                context.set_details(details)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _infer(self, call: Call) -> bytes:
        models = self._models
        try:
            request = messages.decode(
                *messages.open_envelope(await call.read_request(), models), models
            )
            call.reserve((await models.expect(request.inference)).nbytes, call.held)
        except BaseException as error:
            count_refusal(models.refused, call.cause_of(error))
            raise
        request.inference.trace = trace_headers(call.context.invocation_metadata())
        return messages.encode(request, await models.infer(request.inference), models)

    async def _infer_stream(self, call: Call) -> None:
        await Stream(self._models, self._calls, call).run()

    async def _respond(self, name: str, method: Method, call: Call) -> bytes:
        about = _INFERENCE.methods_by_name[name]
        message = await call.read_request()
        if len(message) > MAX_ENVELOPE:
            raise TooLarge(f"{name} takes up to {MAX_ENVELOPE:,} bytes, and no uploaded files")
        request = messages.parse(getattr(service_pb2, about.input_type.name), message)
        response = getattr(service_pb2, about.output_type.name)()
        ParseDict(await method(self._models, request), response, ignore_unknown_fields=True)
        return bytes(response.SerializeToString())

    async def _unknown(self, call: Call) -> bytes:
        raise Unsupported("the server has no such method")

    async def _check(self, call: Call) -> bytes:
        await call.read_request()  # As in Triton, the answer is the same for any service's name.
        return await self._health()

    async def _watch(self, call: Call) -> None:
        await call.read_request()
        told, last = None, False
        while not last:
            last = self._calls.draining.is_set()
            if (health := await self._health()) != told:
                await call.write(told := health)
            await asyncio.sleep(ROUND)

    async def _health(self) -> bytes:
        serving = not self._calls.draining.is_set() and await self._models.is_ready()
        response = health_pb2.HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
        return bytes(response.SerializeToString())
