"""Writing a command's output file."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from trt_async.errors import InvalidInput


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The old file stays until the new one is whole."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidInput(f"cannot write {path}: it is not a plain file")
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".trt-async-{os.getpid()}-{final.name[-100:]}")
    try:
        with ExitStack() as afterwards:
            with draft.open("wb") as file:
                afterwards.callback(draft.unlink, missing_ok=True)
                yield file
            draft.replace(final)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from error
