"""For each check, a scenario that breaks it; and one that uses everything and breaks nothing."""

import numpy as np

from trt_async.events import (
    SLOT_ORIGIN,
    AlgorithmSeen,
    Audited,
    CacheUsed,
    Converted,
    HostSampled,
    InstanceChanged,
    Leased,
    LeaseEnded,
    Mismatched,
    PagedIn,
    PagedOut,
    Pinned,
    SlotCleared,
    Stepped,
    Submitted,
    TensorLayout,
    Unpinned,
)
from trt_async.owners import (
    AllocatorOwner,
    DebugOwner,
    ErrorOwner,
    LoggerOwner,
    OutputOwner,
    ProfilerOwner,
    ProgressOwner,
)
from trt_async.owners.scope import Scope
from trt_async.testing import Scenario

#: By the check that it is about: the story, and the other checks that must fail with it.
STORIES = {}


def breaks(check, *consequences):
    def register(story):
        STORIES[check] = (story, set(consequences))
        return story

    return register


def play(story, **options):
    with Scenario(**options) as s:
        story(s)
    return s


def new_slot(s, size=1024):
    """A slot, taken as the harness takes it. Its engine must be the scenario's first."""
    with Scope(engine=1, phase="infer"):
        slot = s.allocator.take(size, 0, SLOT_ORIGIN)
    s.hand_over(slot)
    return slot


def clear(s, sequence, slot, engine=1):
    s.emit(Submitted(0, "copy", (slot.id,), (slot.id,)))
    s.emit(SlotCleared(engine, sequence, slot.id))


def step(s, *batch, engine=1):
    """One execution. Each of its steps is a sequence, a slot and a number."""
    sequences, slots, numbers = zip(*batch, strict=True)
    with s.request():
        s.use(writes=slots)
        s.sync()
        s.emit(Stepped(engine, sequences, tuple(slot.id for slot in slots), numbers))


def recycle(s, slot):
    s.allocator.take_back(slot)
    s.hand_over(slot)


def healthy_sequences(s):
    """Sequence 1 is long. Sequences 2, 3 and 4 have the other slot in turn, and 3 never steps."""
    with s.engine("decoder"):
        a, b = new_slot(s), new_slot(s)
        clear(s, 1, a)
        clear(s, 1, a)  # Its first step is retried.
        step(s, (1, a, 1))
        clear(s, 2, b)
        step(s, (1, a, 2), (2, b, 1))
        step(s, (2, b, 2), (1, a, 3))
        recycle(s, b)
        clear(s, 3, b)
        recycle(s, b)
        clear(s, 4, b)
        step(s, (4, b, 1))
        step(s, (1, a, 4), (4, b, 2))
        s.free(b)
        step(s, (1, a, 5))
        s.allocator.take_back(a)
        s.free(a)


def pin(s, count=1, size=4096):
    blocks = tuple(s.journal.new_id("allocation") for _ in range(count))
    s.emit(Pinned(blocks, size))
    return blocks


def work(s, *blocks, writes=(), on="lane"):
    """A graph that reads and writes blocks of the pool."""
    stream = s.streams.setdefault(on, len(s.streams))
    s.emit(Submitted(stream, "replay", tuple({*blocks, *writes}), tuple(writes)))


def healthy_pool(s):
    """Two batches reuse their blocks, a slab is trimmed, and an array outlives the pool."""
    table, inputs, output, array = blocks = pin(s, 4)
    s.emit(Leased(table, "lane"))
    s.emit(Leased(array, "array"))
    for lane in ("one", "two"):
        s.emit(Leased(inputs, "inputs"))
        s.emit(Leased(output, "output"))
        work(s, table, inputs, array, writes=[output], on=lane)
        s.emit(Unpinned(pin(s, 2)))
        s.sync(lane)
        s.emit(LeaseEnded(inputs))
        s.emit(LeaseEnded(output))
    s.emit(LeaseEnded(table))
    s.emit(Unpinned(blocks))
    s.emit(LeaseEnded(array))


def healthy(s):
    logger, errors = s.attach(LoggerOwner(s.journal)), s.attach(ErrorOwner(s.journal))
    progress, profiler = s.attach(ProgressOwner(s.journal)), s.attach(ProfilerOwner(s.journal))
    with s.engine("detector"):
        s.call(progress, "phase_start", "build", None, 1)
        s.choose(s.selector(), "conv", {7: 0.5, 8: 0.25})
        s.call(progress, "step_complete", "build", 0)
        s.call(logger, "log", "info", "built")
        s.call(errors, "report_error", "invalid_argument", "harmless")
        weights, scratch = s.allocate(4096, on="load"), s.allocate(512, on="setup")
        s.free(s.allocate(64, on=None), on=None)
        outputs, listener = s.outputs(y="float32"), s.listener()
        for size in (16, 64):
            staging = s.allocate(size, on="copy")
            with s.request(outputs, listener, tensors=["hidden"]):
                s.wait("lane", on="copy")
                s.use(weights, scratch, staging, on="lane")
                s.reallocate(outputs, "y", size, on="lane")
                outputs.notify_shape("y", (size // 4,))
                s.tensor(listener, "hidden", [1.0, 2.0])
                s.call(profiler, "report_layer_time", "conv", 0.25)
            s.wait("copy", on="lane")
            s.free(staging, on="copy")
        s.emit(Audited(1, {"x": (2, 4)}, 2, 4, 0, 4, 0.25, 900, 400))
        kept = s.allocate(32, on="lane")
        s.hand_over(kept)
        s.sync("lane")
        outputs.close()
        s.free(weights, on="unload")
        s.free(scratch, on="default")
    healthy_pool(s)
    s.allocator.close()
    s.free(kept)


def explode(*arguments):
    raise RuntimeError("boom")


def unguarded(kind, callback):
    """An owner whose override has lost the guard around it."""
    return type("Careless", (kind,), {callback: explode})


@breaks("ledger/leak")
def leak(s):
    with s.engine("resnet"), s.request():
        s.allocate(1000)


@breaks("ledger/double-release")
def double_release(s):
    block = s.allocate(64)
    s.free(block)
    s.free(block)


@breaks("ledger/unknown-release")
def release_through_another_allocator(s):
    block = s.allocate(64)
    s.attach(AllocatorOwner(s.journal, s.memory)).deallocate(block.address)
    s.free(block)


@breaks("ledger/callback-order")
def allocation_before_attach(s):
    AllocatorOwner(s.journal, s.memory).allocate(64, 256)


@breaks("ledger/owner-steps")
def allocator_released_while_attached(s):
    s.allocator.release()


@breaks("ledger/no-throw")
def allocator_raises(s):
    s.call(s.attach(unguarded(AllocatorOwner, "allocate")(s.journal, s.memory)), "allocate", 8, 8)


@breaks("ledger/alignment")
def misaligned(s):
    s.free(s.allocate(64, misaligned=True))


@breaks("ledger/limit")
def limit_lifted_behind_the_logs_back(s):
    s.allocator = s.attach(AllocatorOwner(s.journal, s.memory, limit=100))
    s.allocator.limit = None
    s.free(s.allocate(101))


@breaks("ledger/release-order")
def release_on_another_stream(s):
    block = s.allocate(64, on="copy")
    s.wait("compute", on="copy")
    s.use(block, on="compute")
    s.free(block, on="copy")


@breaks("ledger/race")
def read_while_another_stream_writes(s):
    block = s.allocate(64, on=None)
    s.use(writes=[block], on="copy")
    s.use(block, on="compute")
    s.free(block, on=None)


def save(s, block):
    s.emit(Submitted(s.streams.setdefault("copy", len(s.streams)), "copy", (block.id,)))
    s.sync("copy")


def page_out(s, block):
    s.emit(PagedOut(s.allocator.id, block.id, block.size, 0))


def page_in(s, block):
    s.emit(PagedIn(s.allocator.id, block.id, block.size, 0))


@breaks("ledger/paging")
def launch_with_no_weights(s):
    save(s, weights := s.allocate(64, on=None))
    page_out(s, weights)
    s.use(weights, on="compute")
    s.free(weights, on=None)


@breaks("ledger/slot")
def slot_reused_without_clearing(s):
    with s.engine("decoder"):
        slot = new_slot(s)
        clear(s, 1, slot)
        step(s, (1, slot, 1))
        recycle(s, slot)
        step(s, (2, slot, 1))
        s.free(slot)


@breaks("ledger/lease")
def stale_entry_in_a_table(s):
    [block] = pin(s)
    s.emit(Leased(block, "inputs"))
    s.emit(LeaseEnded(block))
    work(s, block)
    s.sync("lane")
    s.emit(Unpinned((block,)))


@breaks("ledger/lease-order")
def block_reused_while_the_gpu_reads_it(s):
    [block] = pin(s)
    s.emit(Leased(block, "inputs"))
    work(s, block)
    s.emit(LeaseEnded(block))
    s.emit(Leased(block, "array"))
    s.sync("lane")
    s.emit(Unpinned((block,)))


@breaks("ledger/use-order")
def use_on_another_stream(s):
    block = s.allocate(64, on="copy")
    s.use(block, on="compute")
    s.free(block, on=None)


@breaks("ledger/device")
def device_fault(s):
    block = s.allocate(64, on="lane")
    s.use(block, on="lane")
    s.device_fault()
    s.free(block, on="unload")  # No wait can succeed now, so none is asked for.


@breaks("output/shape-notified")
def no_shape(s):
    outputs = s.outputs(y="float32")
    with s.request(outputs):
        s.reallocate(outputs, "y", 16)


def _notified(s, shape):
    outputs = s.outputs(y="float32")
    with s.request(outputs):
        s.reallocate(outputs, "y", 16)
        outputs.notify_shape("y", shape)
    return outputs


@breaks("output/shape-valid")
def negative_shape(s):
    _notified(s, (-1, 4))


@breaks("output/shape-fits")
def shape_too_large(s):
    _notified(s, (5,))


@breaks("output/exclusive")
def overlapping_requests(s, second_size=16):
    outputs = s.outputs(y="float32")
    with s.request(outputs):
        s.reallocate(outputs, "y", 16)
        outputs.notify_shape("y", (4,))
        with s.request(outputs):
            s.reallocate(outputs, "y", second_size)
            outputs.notify_shape("y", (4,))


@breaks("output/callback-order")
def shape_after_detach(s):
    outputs = _notified(s, (4,))
    outputs.detach()
    outputs.notify_shape("y", (4,))


@breaks("output/owner-steps")
def output_allocator_detached_twice(s):
    outputs = _notified(s, (4,))
    outputs.detach()
    outputs.detach()


@breaks("output/no-throw", "output/shape-notified")
def output_allocator_raises(s):
    outputs = s.attach(unguarded(OutputOwner, "notify_shape")(s.allocator, {"y": 4}))
    with s.request(outputs):
        s.call(outputs, "notify_shape", "y", (4,))


@breaks("debug/attach-and-detach", "debug/detach-before-release")
def never_detached(s):
    s.listener()
    s.end(close=False)


@breaks("debug/borrowed-tensor")
def view_kept(s):
    kept = []
    s.tensor(s.listener(lambda seen, view: kept.append(view[1:])), "x", np.ones(4))


@breaks("debug/callback-table")
def no_override(s):
    s.listener(fault="no-methods")


@breaks("debug/no-throw-attach")
def half_attached(s):
    s.listener(fault="stuck")


@breaks("debug/stable-owner")
def replaced(s):
    s.listener(to="context")
    s.listener(to="context")


@breaks("debug/no-throw-callbacks")
def listener_raises(s):
    listener = unguarded(DebugOwner, "process_debug_tensor")(s.journal, s.memory)
    s.tensor(s.attach(listener), "x", [1])


@breaks("debug/attach-entry", "debug/callback-table")
def unconfirmed(s):
    s.listener(fault="ignored")


@breaks("debug/detach-before-release")
def listener_released_while_attached(s):
    s.listener().release()


@breaks("debug/arrival")
def tensor_never_arrives(s):
    listener = s.listener()
    with s.request(listener, tensors=["here", "gone"]):
        s.tensor(listener, "here", [1])


def _snapshot(owner, **changes):
    """No selector can make these two mistakes, so their events are made by hand."""
    parts = {"inputs": 1, "outputs": 0, "shapes": (((1,),),), "timing_ms": 1.0, "workspace": 0}
    parts |= {"layouts": (TensorLayout("FLOAT", "", (1,)),), "implementation": "1", "tactic": "2"}
    return AlgorithmSeen(owner.id, 0, "conv", **parts | changes)


@breaks("algorithms/selector-owner")
def snapshot_from_a_stranger(s):
    s.emit(_snapshot(s.allocator))


@breaks("algorithms/context")
def snapshot_with_no_context(s):
    s.emit(_snapshot(s.selector(), shapes=None))


@breaks("algorithms/result-lifetime")
def selector_released_during_the_build(s):
    selector = s.selector()
    selector.close()
    s.choose(selector, "conv", {1: 1.0})


for part in ("timing", "io", "variant"):
    breaks(f"algorithms/{part}")(lambda s, p=part: s.choose(s.selector(), "conv", {1: 1.0}, p))


@breaks("lifecycle/callback-order")
def message_after_release(s):
    logger = s.attach(LoggerOwner(s.journal))
    logger.close()
    logger.log("info", "too late")


@breaks("lifecycle/owner-steps")
def profiler_released_twice(s):
    profiler = s.attach(ProfilerOwner(s.journal))
    profiler.close()
    profiler.release()


@breaks("lifecycle/no-throw")
def logger_raises(s):
    s.call(s.attach(unguarded(LoggerOwner, "log")(s.journal)), "log", "info", "hello")


@breaks("growth/ledger-growth")
def hoarding(s):
    hoard = []
    for _ in range(50):
        with s.request():
            hoard.append(s.allocate(1024, origin="app.py:7"))
    for block in hoard:
        s.free(block)


@breaks("answers/mismatch")
def changed_answer(s):
    with s.engine("encoder"):
        s.emit(Audited(1, {"x": (2, 4)}, 1, 1, 0, 98, 0.0, 9000, 4000))
        s.emit(Mismatched(1, 7, "y", "padding", 0.5, 0.01))


@breaks("precision/conversion")
def rough_conversion(s):
    s.emit(Converted(1, "fp16", "y", 1.0, 0.04, level="warning"))


@breaks("cache/untrusted")
def shared_cache(s):
    s.emit(CacheUsed(1, "plan", "untrusted", "others can write to it"))


@breaks("cache/unwritable")
def full_cache(s):
    s.emit(CacheUsed(1, "plan", "unwritable", "No space left on device"))


@breaks("cache/stalled")
def locked_cache(s):
    s.emit(CacheUsed(1, "plan", "stalled", "whoever holds it has stopped"))


@breaks("python/crash")
def crashed_instance(s):
    s.emit(InstanceChanged("tokenise", 1, 0, "crashed", "killed by SIGKILL", level="warning"))


@breaks("growth/host-growth")
def host_growth(s):
    for count in range(100):
        with s.request():
            s.emit(HostSampled(count << 20))


@breaks("growth/unattributed-growth")
def growth_outside(s):
    for count in range(50):
        with s.request():
            s.sample(unattributed=count << 20)
