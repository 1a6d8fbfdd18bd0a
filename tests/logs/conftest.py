from tests.logs.samples import cli, real

__all__ = ["cli", "real"]
