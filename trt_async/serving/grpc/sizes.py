"""How large a message may be, on the wire and once it is decompressed.

gRPC fixes its own limit when it starts to listen, which is before any model has loaded. So that
limit is as high as the budget allows, and the one that follows from the models is applied here.
gRPC would inflate a small message all the way up to its limit, so we also decompress them here.
"""

from trt_async.serving.budget import Budget
from trt_async.serving.grpc.messages import size_limit
from trt_async.serving.grpc.room import Room
from trt_async.serving.http.compression import decompress
from trt_async.serving.interface import Models, TooLarge
from trt_async.serving.protocol import MAX_ENVELOPE

# Some slack, so that a request of the wrong shape is told so, and not that it is large.
_LEAST_SLACK, _MOST_SLACK = 1 << 20, 64 << 20
_PROTOBUF_LIMIT = 2**31 - 1
_COPIES = 3  # Of a message that gRPC holds at once as it hands that over.


class Sizes:
    def __init__(self, models: Models, budget: Budget, max_body: int | None) -> None:
        self._models = models
        self._budget = budget
        #: gRPC's own limit. It refuses a larger message by its length, and does not read it.
        self.ceiling = min(max_body or budget.limit // _COPIES, budget.limit, _PROTOBUF_LIMIT)
        slack = min(max(budget.limit // 16, _LEAST_SLACK), _MOST_SLACK) + MAX_ENVELOPE
        #: The limit on a message. It never falls, so a model that is unloaded ends no stream.
        self.limit = min(max_body or slack, self.ceiling)
        #: The same, but for the engines alone. A Python model that takes any size nearly always
        #: gets little, and room for its limit would leave room for no other message.
        self.likely = self.limit
        self.update()

    def update(self) -> None:
        """Raise the limit to the largest valid request for any model that is served now."""
        for info in self._models.table():
            size = min(size_limit(info), self.ceiling)
            self.limit = max(self.limit, size)
            if info.kind == "engine":
                self.likely = max(self.likely, size)

    async def unpack(self, message: bytes) -> bytes:
        """Decompress the message if need be, and check its size."""
        if _is_compressed(message):
            self.update()
            return await self._decompress(message)
        if len(message) > self.limit:
            self.update()
            if len(message) > self.limit:
                raise TooLarge(f"the request is over the limit of {self.limit:,} bytes")
        return message

    async def _decompress(self, message: bytes) -> bytes:
        async def take(size: int) -> None:
            room.take(size, "")

        room = Room(self._budget)
        try:
            await take(len(message))
            return await decompress(message, self.limit, take)
        finally:
            room.give_back()


def _is_compressed(message: bytes) -> bool:
    """gRPC does not say, but the headers of gzip and zlib are the start of no valid request.

    In protobuf, gzip's has a wire type that does not exist. zlib's is an integer in a field with an
    odd number, and the only request that has one is for shared memory, which we refuse anyway.
    """
    header = int.from_bytes(message[:2])
    return header == 0x1F8B or (header & 0x8F00 == 0x0800 and header % 31 == 0)
