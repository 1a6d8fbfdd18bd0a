"""``nox`` runs everything that CI does. ``nox -s tests -- ARGS`` passes ARGS to pytest."""

import os

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = ".[dry-run,precision,serve,triton,report,rtx]"

# Each is put in a folder of its own, so that the tests can meet them all in subprocesses.
BINDINGS = {
    "10": "tensorrt-lean-cu13==10.16.1.11",
    "11": "tensorrt-lean-cu13==11.4.0.106",
    "rtx-1.5": "tensorrt-rtx-cu13==1.5.0.114",
    "rtx-1.6": "tensorrt-rtx-cu13==1.6.1.120",
}

# Between them they use every dependency.
OLDEST_TESTS = [
    "tests/analysis/test_report.py",
    "tests/backends/test_bindings.py",
    "tests/backends/test_plain_memory.py",
    "tests/runtime/test_inference.py",
    "tests/runtime/test_soundness.py",
    "tests/serving/grpc",
    "tests/serving/test_app.py",
    "tests/serving/test_protocol.py",
    "tests/systems",
]


@nox.session
def lint(session: nox.Session) -> None:
    session.install("-e", EXTRAS, *nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-logo")


@nox.session
def tests(session: nox.Session) -> None:
    session.install("-e", EXTRAS, *nox.project.dependency_groups(PROJECT, "test"))
    bindings = os.path.abspath(os.path.join(session.virtualenv.location, "bindings"))
    for name, requirement in BINDINGS.items():
        session.install("--target", os.path.join(bindings, name), requirement)
    session.run("pytest", *session.posargs, env={"TRT_ASYNC_TEST_BINDINGS": bindings})


@nox.session(venv_backend="uv", reuse_venv=False)
def oldest(session: nox.Session) -> None:
    """The chief tests again, with each dependency at its lower bound."""
    session.install("--resolution", "lowest-direct", "-e", EXTRAS)
    session.install("httpx", "hypothesis", "pytest", "pytest-timeout", "trio")
    session.run("pytest", *(session.posargs or OLDEST_TESTS))
