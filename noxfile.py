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
    # The bindings alone, of a megabyte each, which the tests put over a stand-in for the libraries.
    "bindings-10.3": "tensorrt-cu12-bindings==10.3.0",
    "bindings-10.14": "tensorrt-cu12-bindings==10.14.1.48.post1",
    "bindings-11.4": "tensorrt-cu12-bindings==11.4.0.106",
    "rtx-1.5": "tensorrt-rtx-cu13==1.5.0.114",
    "rtx-1.6": "tensorrt-rtx-cu13==1.6.1.120",
}

# Between them they use every dependency.
OLDEST_TESTS = [
    "tests/analysis/test_report.py",
    "tests/backends/test_bindings.py",
    "tests/backends/test_plain_memory.py",
    "tests/runtime/test_inference.py",
    "tests/checks/test_soundness.py",
    "tests/serving/grpc",
    "tests/serving/test_app.py",
    "tests/serving/test_protocol.py",
    "tests/systems",
]

# A worker takes a run of neighbouring tests, which share fixtures, and then helps the others.
PYTEST = ["pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]

ENVIRONMENT = {
    # The tests start hundreds of interpreters. uv installs no bytecode, so if Python were told to
    # keep none, as it is in many containers, each of them would compile all that it imports.
    "PYTHONDONTWRITEBYTECODE": None,
    # Every core has a worker already, and BLAS's threads spin while they wait for each other.
    "OPENBLAS_NUM_THREADS": "1",
}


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
    env = ENVIRONMENT | {"TRT_ASYNC_TEST_BINDINGS": bindings}
    session.run(*PYTEST, *session.posargs, env=env)


@nox.session
def exports(session: nox.Session) -> None:
    """The tests that need PyTorch and transformers, which the other environments do without."""
    session.install("-e", ".[dry-run,rtx]", *nox.project.dependency_groups(PROJECT, "exports"))
    # pip can be configured to find a CPU build, where uv would fetch gigabytes of CUDA libraries.
    session.run_install("python", "-m", "pip", "install", "-q", "--no-compile", "torch==2.13.0")
    tests = "tests/sequences/test_encoder_decoders.py"
    session.run("pytest", tests, *session.posargs, env=ENVIRONMENT)


@nox.session(venv_backend="uv", reuse_venv=False)
def oldest(session: nox.Session) -> None:
    """The chief tests again, with each dependency at its lower bound."""
    session.install("--resolution", "lowest-direct", "-e", EXTRAS)
    session.install("httpx", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "trio")
    session.run(*PYTEST, *(session.posargs or OLDEST_TESTS), env=ENVIRONMENT)
