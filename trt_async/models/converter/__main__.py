"""``python -m trt_async.models.converter SOURCE FOLDER PRECISION cpu|gpu``"""

import os
import shutil
import sys
import threading
from pathlib import Path

from trt_async.errors import InvalidModel
from trt_async.models.converter import Exit


def _end_with_parent(folder: Path) -> None:
    """A parent that was killed could not remove the folder, so its child does."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main(source: Path, folder: Path, precision: str, processor: str) -> Exit:
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    try:
        from trt_async.models.converter.rewriter import convert

        changed = convert(source, folder, precision, for_cpu=processor == "cpu")
    except InvalidModel as error:
        return _complain(Exit.REFUSED, error)
    except ImportError as error:
        return _complain(Exit.NO_PACKAGE, error)
    except OSError as error:
        return _complain(Exit.CANNOT_WRITE, error)
    return Exit.DONE if changed else Exit.UNCHANGED


def _complain(status: Exit, error: Exception) -> Exit:
    print(*str(error).split(), file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:]))
