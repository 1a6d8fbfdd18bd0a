"""The handlers of the inference service and the health service.

Each is registered as taking a stream, which is the same on the wire. Otherwise gRPC would wait for
the request before calling it, with no deadline and outside the budget.

Health checks are answered without reading their requests, so they never wait for room. Nothing in
those matters: as in Triton, the answer is the same for any service's name.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from trt_async.errors import Error
from trt_async.serving.grpc import inference, messages
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.calls import Calls, Kind
from trt_async.serving.grpc.methods import METHODS, Method
from trt_async.serving.grpc.statuses import status_of
from trt_async.serving.grpc.streams import Stream
from trt_async.serving.interface import Models, TooLarge
from trt_async.serving.protocol import MAX_ENVELOPE, check_one_response
from trt_async.serving.refusal_counts import count_refusal

_INFERENCE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_WATCH_INTERVAL = 0.1  # Seconds.


class Services:
    def __init__(self, models: Models, calls: Calls) -> None:
        self._models = models
        self._calls = calls
        self._decoder = messages.Decoder(models)

    def handlers(self) -> list[Any]:
        methods = {
            name: self._unary(partial(self._respond, name, method))
            for name, method in METHODS.items()
        }
        methods["ServerLive"] = self._unary(self._live, "probes")
        methods["ServerReady"] = self._unary(self._ready, "probes")
        methods["ModelInfer"] = self._unary(self._infer, infers=True)
        methods["ModelStreamInfer"] = self._streaming(self._infer_stream, "streams", infers=True)
        health = {
            "Check": self._unary(self._health, "probes"),
            "Watch": self._streaming(self._watch, "watches"),
        }
        return [
            grpc.method_handlers_generic_handler(_INFERENCE.full_name, methods),
            grpc.method_handlers_generic_handler(_HEALTH.full_name, health),
        ]

    def _admit(self, context: Any, kind: Kind, infers: bool) -> Call:
        try:
            return self._calls.admit(context, kind)
        except Error as error:
            if infers:
                count_refusal(self._models.refused, error)
            raise

    def _unary(
        self,
        respond: Callable[[Call], Awaitable[bytes]],
        kind: Kind = "calls",
        *,
        infers: bool = False,
    ) -> Any:
        async def handle(requests: object, context: Any) -> bytes | None:
            try:
                call = self._admit(context, kind, infers)
                response = await respond(call)
            except Error as error:
                status = status_of(error)
            else:
                self._calls.begin_write(call, response)
                return response
            if not context.done():  # Else it was interrupted.
                # This is outside the except clause, whose traceback would keep the request alive.
                await context.abort(*status)
            return None

        return grpc.stream_unary_rpc_method_handler(handle)

    def _streaming(
        self, converse: Callable[[Call], Awaitable[None]], kind: Kind, *, infers: bool = False
    ) -> Any:
        async def handle(requests: object, context: Any) -> None:
            try:
                call = self._admit(context, kind, infers)
            except Error as error:
                _set_status(context, error)
                return
            del requests, context  # A traceback that kept these alive would put off a reset.
            try:
                await converse(call)
            except Error as error:
                _set_status(call.context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _infer(self, call: Call) -> bytes:
        try:
            message = await self._calls.read_request(call)
            request = await self._decoder.decode(message, messages.Heading(), call.room.take)
            del message
            check_one_response(request.info)
            self._calls.count(call, request.inference.model)
        except BaseException as error:
            count_refusal(self._models.refused, call.cause_of(error))
            raise
        answer = await inference.run(self._models, request, call, call.room, call.client_waits)
        call.room.hold_response(response := messages.encode(request, answer, self._models))
        return response

    async def _infer_stream(self, call: Call) -> None:
        await Stream(self._models, self._decoder, self._calls, call).run()

    async def _respond(self, name: str, method: Method, call: Call) -> bytes:
        about = _INFERENCE.methods_by_name[name]
        message = await self._calls.read_request(call)
        if len(message) > MAX_ENVELOPE:
            raise TooLarge(f"{name} takes up to {MAX_ENVELOPE:,} bytes, and no uploaded files")
        request = messages.parse(getattr(service_pb2, about.input_type.name), message)
        response = getattr(service_pb2, about.output_type.name)()
        ParseDict(await method(self._models, request), response, ignore_unknown_fields=True)
        call.room.hold_response(encoded := bytes(response.SerializeToString()))
        return encoded

    async def _live(self, call: Call) -> bytes:
        response = service_pb2.ServerLiveResponse(live=await self._models.is_live())
        return bytes(response.SerializeToString())

    async def _ready(self, call: Call) -> bytes:
        response = service_pb2.ServerReadyResponse(ready=await self._models.is_ready())
        return bytes(response.SerializeToString())

    async def _health(self, call: Call) -> bytes:
        serving = not self._calls.draining.is_set() and await self._models.is_ready()
        response = health_pb2.HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
        return bytes(response.SerializeToString())

    async def _watch(self, call: Call) -> None:
        told, last = None, False
        while not last:
            last = self._calls.draining.is_set()
            if (health := await self._health(call)) != told:
                await self._calls.write(call, told := health)
            await asyncio.sleep(_WATCH_INTERVAL)


def _set_status(context: Any, error: Error) -> None:
    code, details = status_of(error)
    context.set_code(code)
    context.set_details(details)
