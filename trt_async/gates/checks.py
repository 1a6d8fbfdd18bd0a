"""Every check of every gate, with what to do when it fails."""

_OWNER = {
    "callback-order": "Attach the owner before TensorRT can call it, and keep it attached "
    "until the TensorRT objects that call it are gone.",
    "owner-steps": "Attach, detach, let the last callback return, then release, once.",
    "no-throw": "Catch exceptions in the override, or call the owner's own method.",
}

#: Reported, but no verdict rests on them.
WARNINGS = frozenset(
    {"arrival", "host-growth", "conversion", "untrusted", "unwritable", "stalled", "crash"}
)

REMEDIES: dict[str, dict[str, str]] = {
    "ledger": {
        "leak": "Destroy contexts and engines before what they belong to, and look for a "
        "reference that keeps one alive.",
        "double-release": "Release each allocation once.",
        "unknown-release": "Release memory through the allocator that gave it.",
        **_OWNER,
        "alignment": "Make the memory source honour the alignment that it is asked for.",
        "limit": "Take all memory through the owner that has the limit.",
        "release-order": "Wait for the stream that uses the memory, or release it on that stream.",
        "use-order": "Wait for the stream that allocated the memory before using it on another.",
        "race": "Make the later stream wait for the earlier one, or give each its own memory.",
        "paging": "Page weights out only once the work that uses them has finished, and copy them "
        "back before any more.",
        "slot": "Give a slot to one sequence at a time, clear it before the first step and never "
        "after, and run each step once, in order.",
        "lease": "Lease a block of the pool to one owner at a time, return it once, and let work "
        "name it only in between.",
        "lease-order": "Wait on the host for the work that uses a block, before the block is "
        "leased again or unpinned.",
        "device": "Restart the process, and run it under compute-sanitizer to find the kernel.",
    },
    "output": {
        "shape-notified": "Do not read an output whose shape TensorRT never gave.",
        "shape-valid": "Check the input shapes: TensorRT could not work this one out.",
        "shape-fits": "Return a buffer of at least the size that TensorRT asks for.",
        "exclusive": "Give each concurrent request its own context and output allocator.",
        **_OWNER,
    },
    "debug": {
        "attach-and-detach": "Use TensorRT 10 or later, and detach every listener that you attach.",
        "borrowed-tensor": "Copy what you need inside the callback, and keep no view.",
        "callback-table": "Implement process_debug_tensor on the attached object.",
        "no-throw-attach": "Remove the listener from the context when attaching fails.",
        "stable-owner": "Do not replace or remove a context's listener while it is attached.",
        "no-throw-callbacks": _OWNER["no-throw"],
        "attach-entry": "Give each context a listener of its own, and attach it through TensorRT.",
        "detach-before-release": _OWNER["owner-steps"],
        "arrival": "Check the name. TensorRT-RTX never delivers a marked tensor; there, use the "
        "names that a trace lists.",
    },
    "algorithms": {
        "selector-owner": "Take snapshots through a SelectorOwner.",
        "result-lifetime": "Keep the selector attached for the whole build, and release it after.",
        "timing": "Copy the algorithm's timing and workspace inside the callback.",
        "context": "Copy the layer's name, tensor counts and shapes inside the callback.",
        "io": "Copy each tensor's type, strides and vectorisation inside the callback.",
        "variant": "Copy the implementation and tactic inside the callback.",
    },
    "lifecycle": _OWNER,
    "growth": {
        "ledger-growth": "Reuse or drop what is made there for each request.",
        "unattributed-growth": "Look for device memory that each request takes outside "
        "TensorRT's allocator: cuMemAlloc, a framework's tensors, streams or contexts.",
        "host-growth": "Look for inputs, outputs or other objects that are kept for each request. "
        "tracemalloc or memray can find the line.",
    },
    "answers": {
        "mismatch": "The engine now runs each request alone and unpadded, but earlier answers may "
        "have been wrong. Export a model that treats each row alone and masks its padding, or load "
        "it without max_batch and lengths.",
    },
    # These are no gates, since they only ever warn.
    "precision": {
        "conversion": "Check its answers on real inputs, or load it in a higher precision.",
    },
    "cache": {
        "untrusted": "A plan is code, so only its user may write to the cache. Run `chmod -R go-w` "
        "on it, or set TRT_ASYNC_CACHE to a folder of your own. In Kubernetes, set "
        "fsGroupChangePolicy to OnRootMismatch.",
        "unwritable": "Set TRT_ASYNC_CACHE to a folder that can be written and has room, or the "
        "next load will do this work again.",
        "stalled": "Resume or end the suspended process. Until then, each such load waits first.",
    },
    "python": {
        "crash": "The requests that it was running failed. Look in the server's standard error for "
        "its last words, and in the kernel's log if it was killed for its memory.",
    },
}
