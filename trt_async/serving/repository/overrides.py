"""A configuration that comes with a load request, in place of the model's ``config.pbtxt``.

The repository's owner decides which files are read, so a client's configuration may name no others.
No configuration can ask for code to be run.
"""

from collections.abc import Iterator
from pathlib import Path

from trt_async.errors import InvalidModel
from trt_async.serving.repository import files, python, versions
from trt_async.serving.repository.config import CONFIG_FILE, Message, parse_json
from trt_async.serving.repository.parameters import example_files
from trt_async.serving.repository.specs import versions_of


def overridden(folder: Path, own: Message, text: str) -> Message:
    """The configuration in the JSON ``text``, with the checksums of the model's ``own`` too."""
    config = parse_json(text)
    if others := set(_files_read(folder, config)) - set(_files_read(folder, own)):
        raise InvalidModel(
            f"it would read {min(others).relative_to(folder)}, which the model's {CONFIG_FILE} "
            "does not. A load request cannot change which files are read."
        )
    if python.environment_text(config) != python.environment_text(own):
        raise InvalidModel(f"a load request cannot change {python.ENVIRONMENT}")
    agents = config.model_repository_agents.agents
    for agent in own.model_repository_agents.agents:
        if agent not in agents:
            agents.append(agent)
    return config


def _files_read(folder: Path, config: Message) -> Iterator[Path]:
    backend, filename = versions.backend_of(config), config.default_model_filename
    for version in versions_of(folder, config):
        if backend != versions.ENSEMBLE:
            yield versions.model_file(folder / str(version), backend, filename)
    checksums = [key for agent in config.model_repository_agents.agents for key in agent.parameters]
    names = {
        folder: [
            *[output.label_filename for output in config.output],
            *[key.partition(":")[2] for key in checksums],
            *example_files(config),
        ],
        folder / "warmup": [
            given.input_data_file for each in config.model_warmup for given in each.inputs.values()
        ],
        folder / "initial_state": [
            given.data_file
            for each in config.sequence_batching.state
            for given in each.initial_state
        ],
    }
    for place, own in names.items():
        yield from (files.inside(place, name, "the configuration") for name in own if name)
