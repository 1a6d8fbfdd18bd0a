"""The Dockerfile and the Kubernetes manifest. Nothing here builds an image or has a cluster."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import typer

from trt_async.cli import app
from trt_async.cli.command import PREFIX

yaml = pytest.importorskip("yaml")

ROOT = Path(__file__).parents[2]
DOCKERFILE, MANIFEST = (ROOT / "examples/deploying" / n for n in ("Dockerfile", "kubernetes.yaml"))
SERVE = typer.main.get_command(app).commands["serve"]


def parsed(arguments):
    """The options, as the server would have them. An unknown flag or a bad value raises."""
    with SERVE.make_context("serve", list(arguments)) as context:
        return context.params


def lint(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs {program}, which .ci/run installs")
    offline = os.environ | {"CKV_SKIP_PACKAGE_UPDATE_CHECK": "true"}
    result = subprocess.run([program, *arguments], capture_output=True, text=True, env=offline)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(("file", "kind"), [(DOCKERFILE, "dockerfile"), (MANIFEST, "kubernetes")])
def test_checkov_finds_nothing(file, kind):
    said = lint("checkov", "--file", file, "--framework", kind, "--skip-download", "--quiet")
    assert re.search(r"Passed checks: [1-9]\d*, Failed checks: 0", said)


def test_the_manifest_fits_the_schema_of_kubernetes():
    said = lint("kubernetes-validate", "--strict", "--kubernetes-version=1.30", MANIFEST)
    assert said.count("passed") == len(list(yaml.safe_load_all(MANIFEST.read_text())))


def test_the_image_runs_the_server_with_options_that_it_has():
    text = DOCKERFILE.read_text()
    entrypoint, command = map(json.loads, re.findall(r"^(?:ENTRYPOINT|CMD) (.*)", text, re.M))
    assert (entrypoint, bool(parsed(command)["model_repository"])) == (["trt-async", "serve"], True)
    (variable,) = re.findall(rf"{PREFIX}_SERVE_(\w+)", text)
    assert variable.lower() in parsed([])
    project = (ROOT / "pyproject.toml").read_text()
    for extra in re.search(r"EXTRAS=(\S+)", text)[1].split(","):
        assert f"\n{extra} = [" in project


def test_the_manifest_agrees_with_the_servers_options():
    pod = next(yaml.safe_load_all(MANIFEST.read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    options = parsed(container["args"])
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert (ports["https"], ports["metrics"]) == (options["port"], options["metrics_port"])
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > pause + options["drain"]
    mounts = [Path(each["mountPath"]) for each in container["volumeMounts"]]
    for name in ("tls_cert", "tls_key", "api_key_file", "log"):
        assert Path(options[name]).parent in mounts


def test_the_page_names_only_flags_and_variables_that_exist():
    prose = re.sub(r"```console.*?```", "", (ROOT / "docs/deploying.md").read_text(), flags=re.S)
    ours = {flag for each in SERVE.params for flag in (*each.opts, *each.secondary_opts)}
    dockers = {"--stop-timeout", "--shm-size"}
    assert set(re.findall(r"(?<!-)--[a-z][\w-]+", prose)) - ours == dockers
    assert {name.lower() for name in re.findall(rf"{PREFIX}_SERVE_(\w+)", prose)} <= set(parsed([]))
