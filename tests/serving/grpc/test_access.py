"""TLS, and the bearer key."""

import logging

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.serving.grpc.support import INFER, refusal, request, serving
from tests.serving.support import certify
from trt_async import InvalidInput
from trt_async.serving.access import Access

LOCKED = Access(api_key=b"open-sesame")
KEY = [("authorization", "Bearer open-sesame")]


@pytest.mark.parametrize("given", [None, "Bearer open-sesam", "Basic open-sesame", "open-sesame"])
async def test_a_call_without_the_key_is_refused_before_its_message_is_read(given, caplog):
    metadata = [("authorization", given)] if given else []
    caplog.set_level(logging.DEBUG)
    async with serving(access=LOCKED) as server:
        for call in [
            server.channel.stream_unary(INFER)(metadata=metadata),
            server.stub.ModelStreamInfer(metadata=metadata),
            server.stub.ModelReady(service_pb2.ModelReadyRequest(name="FP32"), metadata=metadata),
            server.stub.RepositoryModelUnload(
                service_pb2.RepositoryModelUnloadRequest(model_name="FP32"), metadata=metadata
            ),
        ]:
            code, details = await refusal(call)
            assert (code, "sesam" in details) == ("UNAUTHENTICATED", False)
        assert server.models.refusals == ["unauthorized"] * 2
        assert not server.models.controlled
    assert "sesam" not in caplog.text


async def test_the_key_opens_everything():
    async with serving(access=LOCKED) as server:
        await server.stub.ModelInfer(request(), metadata=KEY)
        stream = server.stub.ModelStreamInfer(iter([request()]), metadata=KEY)
        assert [reply.error_message async for reply in stream] == [""]
        assert await server.client.is_model_ready("FP32", headers=dict(KEY))


async def test_health_needs_no_key():
    async with serving(access=LOCKED) as server:
        assert await server.client.is_server_live()
        assert await server.client.is_server_ready()
        health, ask = health_pb2_grpc.HealthStub(server.channel), health_pb2.HealthCheckRequest()
        answers = await health.Check(ask), await health.Watch(ask).read()
        assert [each.status for each in answers] == [health_pb2.HealthCheckResponse.SERVING] * 2


async def test_with_a_certificate_only_tls_is_served(tmp_path):
    certificate, key = certify(tmp_path, "server")
    trusting = grpc.ssl_channel_credentials(certificate.read_bytes())
    async with (
        serving(access=Access(str(certificate), str(key), LOCKED.api_key)) as server,
        grpc.aio.secure_channel(
            f"127.0.0.1:{server.port}", trusting, [("grpc.enable_http_proxy", 0)]
        ) as channel,
    ):
        answer = await GRPCInferenceServiceStub(channel).ModelInfer(request(id="a"), metadata=KEY)
        assert answer.id == "a"
        assert (await refusal(server.stub.ModelInfer(request(), metadata=KEY)))[0] == "UNAVAILABLE"


@pytest.mark.parametrize(("key", "cause"), [("other.key", "mismatch"), ("none", "No such file")])
async def test_a_key_that_cannot_be_used_is_named(tmp_path, key, cause):
    certificate, _ = certify(tmp_path, "server")
    certify(tmp_path, "other")
    with pytest.raises(InvalidInput, match=f"server.pem with the key .*{key}: .*{cause}"):
        async with serving(access=Access(str(certificate), str(tmp_path / key))):
            pass
