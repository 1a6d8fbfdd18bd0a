"""Several repositories, served as one."""

from collections.abc import Iterable

from trt_async.serving.interface import NotFound
from trt_async.serving.models.spec import ModelSpec, Unreadable
from trt_async.serving.repository.repository import Repository


class Repositories:
    """As in Triton, a model that is in two of them cannot be loaded from either."""

    def __init__(self, repositories: Iterable[Repository]) -> None:
        # A folder that is named twice is still one repository.
        self._each = list({each.path.resolve(): each for each in repositories}.values())

    def names(self) -> list[str]:
        return sorted({name for each in self._each for name in each.names()})

    def read(self, name: str, override: str = "") -> list[ModelSpec]:
        first, *others = self._holders(name)
        if others:
            raise Unreadable(
                f"model {name!r} is in both {first.path} and {others[0].path}. Rename one."
            )
        return first.read(name, override)

    def fingerprint(self, name: str) -> str:
        return " ".join(each.fingerprint(name) for each in self._holders(name))

    def _holders(self, name: str) -> list[Repository]:
        if not (holders := [each for each in self._each if name in each.names()]):
            raise NotFound(f"the repository has no model {name[:200]!r}")
        return holders
