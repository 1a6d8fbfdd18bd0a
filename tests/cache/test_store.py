"""The cache's folder: what it keeps, what it refuses, and what it leaves alone."""

import os
import signal
import stat
import time
from types import SimpleNamespace

import pytest

from tests.support import command, python
from trt_async import Closed, InvalidInput
from trt_async.cache.store import Damaged, Store, Untrusted, size_limit

A, B, C = (f"{letter * 64}.plan" for letter in "abc")


@pytest.fixture
def store(cache):
    return Store(cache, limit=10_000)


def test_an_entry_comes_back_and_only_its_owner_can_touch_it(tmp_path):
    before = os.umask(0)
    try:
        (store := Store(tmp_path / "new")).write(A, "model", b"data")
    finally:
        os.umask(before)
    assert (store.read(A)[:], store.read(B)) == (b"data", None)
    paths = [tmp_path / "new", store.folder, store.folder / A]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-1] + b"?",
        lambda data: data[:20],
        lambda data: b"\xff" + data[1:],
        lambda data: data.replace(A.encode(), B.encode()),
        lambda data: b"[" * 100_000,
    ],
)
def test_a_damaged_or_renamed_entry_is_never_returned(store, spoil):
    store.write(A, "model", b"data")
    (store.folder / A).write_bytes(spoil((store.folder / A).read_bytes()))
    with pytest.raises(Damaged):
        store.read(A)
    assert len(store.entries()) == 1


def test_what_others_could_have_written_is_not_used(store):
    store.write(A, "model", b"data")
    (store.folder / A).chmod(0o666)
    with pytest.raises(Untrusted, match="others can write"):
        store.read(A)
    store.folder.chmod(0o777)
    for use in (lambda: store.read(A), lambda: store.write(B, "model", b"data")):
        with pytest.raises(PermissionError, match="others can write"):
            use()
    assert "chmod -R go-w" in command("cache").stderr


def test_the_limit_may_have_a_unit(monkeypatch):
    monkeypatch.setenv("TRT_ASYNC_CACHE_BYTES", "2GiB")
    assert size_limit() == 2 << 30
    monkeypatch.setenv("TRT_ASYNC_CACHE_BYTES", "plenty")
    with pytest.raises(InvalidInput, match="TRT_ASYNC_CACHE_BYTES: a size is"):
        size_limit()


def test_a_holder_that_shows_signs_of_life_is_waited_for_past_any_patience(store, monkeypatch):
    """The waiter's clock leaps an hour with each of the holder's beats."""
    monkeypatch.setattr("trt_async.cache.store._HEARTBEAT", 0.001)
    alive, hours = store.folder / f"{A}.alive", []

    def cancelled():
        before = alive.exists() and alive.stat().st_mtime_ns
        while (alive.exists() and alive.stat().st_mtime_ns) == before:
            time.sleep(0.001)
        hours.append(1)
        return len(hours) > 3

    clock = SimpleNamespace(monotonic=lambda: 3600 * len(hours))
    with store.locked(A, lambda: False), pytest.raises(Closed, match="cancelled"):  # noqa: PT012
        monkeypatch.setattr("trt_async.cache.store.time", clock)
        with store.locked(A, cancelled):
            pass
    assert not alive.exists()


def test_the_least_recently_used_entries_make_way(store):
    for age, name in enumerate((A, B)):
        store.write(name, name[0], bytes(4000))
        os.utime(store.folder / name, (age, age))
    store.read(A)
    store.write(C, "c", bytes(4000))
    assert sorted(entry.label for entry in store.entries()) == ["a", "c"]
    with pytest.raises(OSError, match="more than the cache's limit"):
        store.write(B, "b", bytes(10_000))
    assert len(store.entries()) == 2


KILLED = """
import os, signal, sys
from pathlib import Path
from trt_async.cache.store import Store
store, name = Store(Path(sys.argv[1])), sys.argv[2]
if sys.argv[3] == "half":  # The kernel kills a process that writes past this limit.
    import resource
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
else:
    os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
with store.locked(name, lambda: False):
    store.write(name, "new", bytes(4000))
"""


@pytest.mark.parametrize(("when", "cause"), [("half", signal.SIGXFSZ), ("all", signal.SIGKILL)])
def test_a_kill_during_a_write_leaves_the_old_entry_and_frees_the_lock(store, cache, when, cause):
    store.write(A, "old", b"old")
    assert python("-c", KILLED, cache, A, when).returncode == -cause
    (part,) = store.folder.glob("*.part")
    assert (store.read(A)[:], [entry.label for entry in store.entries()]) == (b"old", ["old"])
    os.utime(part, (0, 0))
    with store.locked(A, lambda: False):
        store.write(A, "next", b"next")
    assert (store.read(A)[:], part.exists()) == (b"next", False)


def test_the_command_lists_and_clears_only_what_the_cache_wrote(store, cache):
    store.write(A, "[red]\x1b[2J.onnx", bytes(2000))
    theirs = [cache / A, store.folder / "notes.txt", store.folder / f"{B}.bak"]
    theirs.append(store.folder / B.replace("plan", "json"))
    for path in theirs:
        path.write_text("mine")
    listing = command("cache").stdout
    assert r"[red]\x1b[2J.onnx" in listing
    assert "1 entry, 2.2 kB" in listing
    assert "Removed 1 entry" in command("cache", "clear").stdout
    assert (store.entries(), all(path.exists() for path in theirs)) == ([], True)
