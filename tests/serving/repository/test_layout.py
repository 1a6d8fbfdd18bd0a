"""Folders, versions and files, as people and Kubernetes leave them."""

import os

import pytest

from tests import models
from tests.serving.repository.support import PLAIN, RELU, X, read, write
from trt_async import InvalidModel
from trt_async.serving.interface import NotFound
from trt_async.serving.repository import Repositories, Repository

LABELLED = PLAIN.replace('"y"', '"y" label_filename: "labels.txt"')
posix = pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")


def test_only_folders_that_are_not_hidden_are_models(tmp_path):
    for name in ("..data", ".git", "lost+found", "__MACOSX", "b", "a"):
        (tmp_path / name).mkdir()
    (tmp_path / "README").touch()
    assert Repository(tmp_path).names() == ["a", "b"]


def test_a_path_that_is_no_repository_is_refused(tmp_path):
    write(tmp_path, PLAIN)
    with pytest.raises(InvalidModel, match="the folder above it"):
        Repository(tmp_path / "m")
    with pytest.raises(InvalidModel, match=r"cannot list .*missing"):
        Repository(tmp_path / "missing")


@pytest.mark.parametrize("name", ["", ".", "..", "../other/m", "m/", "m/../m", "m\0", "{other}"])
def test_a_name_from_a_client_is_never_taken_as_a_path(tmp_path, name):
    repository, other = write(tmp_path / "ours"), write(tmp_path / "other")
    for method in (repository.read, repository.fingerprint):
        with pytest.raises(NotFound):
            method(name.format(other=other.path / "m"))


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { latest { num_versions: 4 } }", [1, 2, 10]),
        ("version_policy: { all: {} }", [1, 2, 10]),
        ("version_policy { specific { versions: [2, 1, 7] } }", [1, 2]),
    ],
)
def test_the_policy_chooses_among_the_numbered_folders(tmp_path, policy, served):
    specs = write(tmp_path, policy, versions=(1, 2, 10, "011", "old", "12.bak")).read("m")
    assert [(s.version, s.file.parent.name) for s in specs] == [(v, str(v)) for v in served]


@pytest.mark.parametrize(
    ("config", "versions", "cause"),
    [
        ("", ["01"], "no leading zero"),
        ("", [0], "versions begin at 1"),
        ("version_policy { specific { versions: 2 } }", [1], r"none of the versions.*\[1\]"),
        ('backend: "tensorrt"', [1], "has no model.plan"),
        ('default_model_filename: "best.onnx"', [1], "has no best.onnx"),
    ],
)
def test_a_model_with_nothing_to_serve_is_refused(tmp_path, config, versions, cause):
    with pytest.raises(InvalidModel, match=f"model 'm'.*{cause}"):
        read(tmp_path, config, versions=versions)


@pytest.mark.parametrize(
    ("config", "file", "platform"),
    [
        (None, "model.plan", "tensorrt_plan"),
        ('platform: "onnxruntime_onnx"', "model.onnx", "onnxruntime_onnx"),
        ('backend: "onnxruntime"', "model.onnx", "onnxruntime_onnx"),
        ('default_model_filename: "big"', "big/model.onnx", "onnxruntime_onnx"),
    ],
)
def test_the_configuration_chooses_the_file(tmp_path, config, file, platform):
    write(tmp_path, graph=None)
    (tmp_path / "m/1/big").mkdir()
    models.save(tmp_path / "m/1/big", RELU, "model.onnx")
    spec = read(tmp_path, config)
    assert (spec.file, spec.config["platform"]) == (tmp_path / "m/1" / file, platform)


@pytest.mark.parametrize(
    "template",
    [
        "default_model_filename: @",
        'output { name: "y" data_type: TYPE_FP32 dims: 4 label_filename: @ }',
        'parameters { key: "example" value { string_value: @ } }',
        'model_warmup { batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 4 '
        "input_data_file: @ } } }",
        'sequence_batching { state { input_name: "x" output_name: "y" data_type: TYPE_FP32 dims: 4 '
        "initial_state { data_type: TYPE_FP32 dims: 4 data_file: @ } } }",
    ],
    ids=lambda template: template[:10],
)
def test_a_file_name_cannot_lead_out_of_its_folder(tmp_path, template):
    outside = models.save(tmp_path, RELU, "outside.onnx")
    for name in (str(outside), "../../outside.onnx", "a/../../b", "..\\b", "C:b", "a\0b"):
        with pytest.raises(InvalidModel, match="must name a file within"):
            read(tmp_path / "repository", template.replace("@", repr(name)))


@posix
def test_the_links_of_a_config_map_are_followed_and_a_swap_changes_the_fingerprint(tmp_path):
    repository, folder = write(tmp_path / "repository"), tmp_path / "repository/m"
    for size in (2, 3):
        (tmp_path / str(size)).mkdir()
        (tmp_path / str(size) / "config.pbtxt").write_text(f"max_batch_size: {size}")
        os.utime(tmp_path / str(size) / "config.pbtxt", (0, 0))
    (folder / "config.pbtxt").symlink_to("..data/config.pbtxt")
    (folder / "circle").symlink_to(".")
    with pytest.raises(InvalidModel, match=r"cannot read .*config\.pbtxt"):
        repository.read("m")

    prints = set()
    for size in (2, 3):
        (folder / "..data").unlink(missing_ok=True)
        (folder / "..data").symlink_to(tmp_path / str(size))
        assert repository.read("m")[0].max_batch_size == size
        prints.add(repository.fingerprint("m"))
    assert len(prints) == 2


@posix
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    repository = write(tmp_path)
    os.mkfifo(tmp_path / "m/config.pbtxt")
    with pytest.raises(InvalidModel, match="is not a file"):
        repository.read("m")


def test_the_fingerprint_changes_just_when_the_model_does(tmp_path):
    repository = write(tmp_path, PLAIN)
    prints = [repository.fingerprint("m")]
    repository.read("m")
    (tmp_path / "m/.config.pbtxt.swp").touch()
    (tmp_path / "other").mkdir()
    assert repository.fingerprint("m") == prints[0]
    for change in ({"2/model.onnx": b""}, {"2/model.onnx": b"more"}, {"config.pbtxt": X}):
        prints.append(write(tmp_path, versions=(), files=change).fingerprint("m"))
    assert len(set(prints)) == 4


SAVED = {
    "with a byte order mark": lambda text: text.encode("utf-8-sig"),
    "on Windows": lambda text: text.replace("\n", "\r\n").encode(),
    "with bare returns": lambda text: text.replace("\n", "\r").encode(),
    "with no last line ending": lambda text: text.removesuffix("\n").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_text_files_mean_the_same_however_they_are_saved(tmp_path, how):
    config, labels = "# Café\n" + LABELLED, "tench\n\nsea lion\u2028pup\ncafé\n"
    plain = read(tmp_path, config, files={"labels.txt": labels})
    assert plain.labels == {"y": ("tench", "", "sea lion\u2028pup", "café")}
    assert read(tmp_path, SAVED[how](config), files={"labels.txt": SAVED[how](labels)}) == plain


@pytest.mark.parametrize("name", ["config.pbtxt", "labels.txt"])
@pytest.mark.parametrize(("encoding", "cause"), [("utf-16", "UTF-16"), ("cp1252", "line 2 of")])
def test_another_encoding_is_refused_with_the_remedy(tmp_path, name, encoding, cause):
    with pytest.raises(InvalidModel, match=f"{cause}.*Save it as UTF-8"):
        read(tmp_path, LABELLED, files={name: "#\n# Café\n".encode(encoding)})


def test_several_repositories_are_one_and_a_name_in_two_is_an_error(tmp_path):
    first, second = write(tmp_path / "first"), write(tmp_path / "second")
    both = Repositories([first, second, Repository(tmp_path / "first")])
    with pytest.raises(InvalidModel, match=r"model 'm' is in both .*first and .*second"):
        both.read("m")
    before = both.fingerprint("m")
    (second.path / "m").rename(second.path / "n")
    assert both.fingerprint("m") != before
    homes = [both.read(name)[0].file.parents[2] for name in both.names()]
    assert homes == [first.path, second.path]
    with pytest.raises(NotFound):
        both.read("../first/m")


def test_without_auto_completion_tensors_are_declared_and_batching_is_asked_for(tmp_path):
    def read(config):
        (spec,) = Repository(write(tmp_path, config, None).path, auto_complete=False).read("m")
        return spec

    with pytest.raises(InvalidModel, match=r"needs a config\.pbtxt that declares each input"):
        read(None)
    assert (read(PLAIN).joined, read(PLAIN + "dynamic_batching {}").joined) == (False, True)
