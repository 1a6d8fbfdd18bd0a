"""TLS and the bearer key, on the HTTP ports."""

import gc
import socket
import ssl
import weakref

import anyio
import numpy as np
import pytest

from tests.serving.support import Echo, certify
from tests.serving.wire import LIVE, binary, head, own_server
from tests.support import until
from trt_async import InvalidInput
from trt_async.serving.access import Access
from trt_async.serving.frontends.connections import Connection
from trt_async.serving.http.routes import ROUTES

X = np.arange(8, dtype=np.float32).reshape(2, 4)
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture
def anyio_backend(server_loop):
    return server_loop


@pytest.fixture(scope="module")
def access(tmp_path_factory):
    return Access(*map(str, certify(tmp_path_factory.mktemp("tls"))), b"sesame")


@pytest.fixture
def tls(access):
    return ssl.create_default_context(cafile=access.certificate)


@pytest.mark.parametrize(
    "given", [None, "Bearer sesam", "Bearer sesame!", "Basic sesame", "sesame"]
)
async def test_only_health_is_answered_without_the_key(given):
    models, headers = Echo(), {"Authorization": given} if given else {}
    async with own_server(models, access=Access(api_key=b"sesame")) as server:
        client = await server.connect()
        for path, (methods, _) in {**ROUTES, "/nowhere": (["GET"], "")}.items():
            answer = await client.ask(head(path.format(model="m", version=1), headers, methods[0]))
            if path.startswith("/v2/health/"):
                assert answer.status == 200
            else:
                assert (answer.status, answer.headers["www-authenticate"]) == (401, "Bearer")
                assert b"sesam" not in answer.body
        assert (models.calls, models.refusals) == ([], ["unauthorized"] * 6)
        np.testing.assert_array_equal((await client.ask(binary(X, KEY))).y, X)
        assert (await client.ask(binary(X, headers))).status == 401  # Each request needs it.


async def test_a_request_without_the_key_is_refused_before_its_body_is_read():
    async with own_server(Echo(), access=Access(api_key=b"sesame")) as server:
        for expects in ({}, {"Expect": "100-continue"}):
            client = await server.connect()
            answer = await client.ask(head(headers={"Content-Length": 1 << 20, **expects}))
            assert (answer.status, server.budget.used) == (401, 0)


async def test_a_malformed_request_is_not_quoted():
    async with own_server(Echo(), access=Access(api_key=b"sesame")) as server:
        for bad in (head(headers={"Authorization": "Bearer sesame\0"}), head("http://:?sesame")):
            answer = await (await server.connect()).ask(bad)
            assert (answer.status, b"sesame" in answer.body) == (400, False)


async def test_both_ports_speak_tls_and_need_the_key(access, tls):
    large = np.arange(1 << 21, dtype=np.float32).reshape(-1, 4)
    async with own_server(Echo(), access=access) as server:
        client = await server.connect(ssl=tls)
        client.writer.write(binary(large, KEY) + binary(X, KEY) + binary(X))
        for x in (large, X):
            np.testing.assert_array_equal((await client.answer()).y, x)
        assert (await client.answer()).status == 401
        answer = await client.ask(binary(large, KEY | {"Connection": "close"}))
        np.testing.assert_array_equal(answer.y, large)
        assert await client.is_closed()

        scraper = await server.connect(server.metrics_port, tls)
        asked = [("/metrics", {}), ("/metrics", KEY), ("/v2", KEY)]
        answers = [await scraper.ask(head(path, key, "GET")) for path, key in asked]
        assert [answer.status for answer in answers] == [401, 200, 404]

        for port in (server.port, server.metrics_port):
            plain = await server.connect(port)
            plain.writer.write(LIVE)
            assert b"HTTP" not in await plain.reader.read()


async def test_a_stalled_handshake_is_dropped(clock, access):
    async with own_server(Echo(), timeout=0.05, access=access) as server:
        for start in (b"", b"\x16\x03\x01\x02\x00"):
            client = await server.connect()
            client.writer.write(start)
            assert await client.is_closed()
        server.shutdown.stop(at_once=False)
        await clock.advance_until(server.stopped.is_set)


async def test_a_drain_does_not_wait_for_a_clients_part_of_tls(clock, access, tls):
    def ask():
        silent.connect(("127.0.0.1", server.port))
        silent.sendall(LIVE)
        return silent.recv(1000)

    async with own_server(Echo(), access=access) as server:
        with tls.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as silent:
            await server.connect()
            assert b"200 OK" in await anyio.to_thread.run_sync(ask)
            server.shutdown.stop(at_once=False)
            while not server.stopped.is_set():
                await clock.advance(1)
                await anyio.sleep(0.05)
            assert clock.now() < 1000 + 600


async def test_a_client_that_leaves_tls_cancels_its_request(clock, access, tls):
    models = Echo()
    models.go = anyio.Event()
    async with own_server(models, access=access) as server:
        client = await server.connect(ssl=tls)
        client.writer.write(binary(X, KEY))
        await until(lambda: models.calls)
        client.writer.close()
        await until(lambda: models.observed)
        assert models.observed == [("m", 499)]


async def test_a_certificate_that_cannot_be_used_is_named(access):
    with pytest.raises(ExceptionGroup) as raised:
        async with own_server(Echo(), access=Access(access.private_key, access.certificate)):
            pass
    assert raised.group_contains(InvalidInput, match=r"the certificate .*server\.key")


async def test_a_dropped_tls_connection_is_freed_with_no_collection(access, tls, monkeypatch):
    made, make = [], Connection.connection_made

    def noting(connection, transport):
        made.append((weakref.ref(connection), transport))
        make(connection, transport)

    monkeypatch.setattr(Connection, "connection_made", noting)
    gc.disable()
    try:
        async with own_server(Echo(), access=access) as server:
            assert (await (await server.connect(ssl=tls)).ask(LIVE)).status == 200
            connection, transport = made.pop()
            transport.abort()
            del transport
            await until(lambda: connection() is None)
    finally:
        gc.enable()
