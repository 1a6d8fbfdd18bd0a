"""External weights: which files a model has, and what is said when one is amiss."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from tests.models import save
from tests.runtime.test_loading import LFS
from tests.support import python
from trt_async import InvalidModel
from trt_async.models.files import identify
from trt_async.models.outline import declared_inputs


def external(location, **entries):
    tensor = onnx.TensorProto(name="w", dims=[1], data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def holding(*tensors, **fields):
    return onnx.GraphProto(initializer=tensors, **fields)


def write(folder, graph, **fields):
    path = folder / "model.onnx"
    path.write_bytes(onnx.ModelProto(ir_version=10, graph=graph, **fields).SerializeToString())
    return path


def field(number, payload, size=None):
    """A length-delimited field, for files that the onnx package will not write."""
    size, head = len(payload) if size is None else size, bytearray([number << 3 | 2])
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + payload


def everywhere():
    """A model with an external tensor in each place that can hold one, and their locations."""
    locations = []

    def tensor():
        locations.append(f"{len(locations)}.bin")
        return external(locations[-1])

    def sparse():
        return onnx.SparseTensorProto(values=tensor(), indices=tensor())

    def node():
        inner = helper.make_node("If", [], [], then_branch=holding(tensor()))
        return helper.make_node(
            "Any",
            [],
            [],
            one=tensor(),
            several=[tensor(), tensor()],
            sparse=sparse(),
            sparses=[sparse()],
            graph=holding(tensor(), node=[inner]),
            graphs=[holding(tensor())],
            number=0.5,
        )

    default = helper.make_attribute("default", tensor())
    model = onnx.ModelProto(
        ir_version=10,
        graph=holding(tensor(), node=[node()], sparse_initializer=[sparse()]),
        functions=[onnx.FunctionProto(node=[node()], attribute_proto=[default])],
        training_info=[{"initialization": holding(tensor()), "algorithm": holding(tensor())}],
    )
    return model.SerializeToString(), locations


def test_every_place_that_can_hold_a_tensor_is_searched(tmp_path):
    content, locations = everywhere()
    (tmp_path / "model.onnx").write_bytes(content)
    for location in locations:
        (tmp_path / location).write_bytes(bytes(4))
    found = identify(tmp_path / "model.onnx").weights
    assert sorted(found) == sorted(tmp_path / location for location in locations)


def test_a_file_is_listed_once_and_only_if_a_tensor_is_in_it(tmp_path):
    inline = external("stale.bin")
    inline.data_location = onnx.TensorProto.DEFAULT
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/w.bin").write_bytes(bytes(8))
    graph = holding(external("sub/w.bin"), external("./sub/w.bin", offset=4, length=4), inline)
    assert identify(write(tmp_path, graph)).weights == (tmp_path / "sub/w.bin",)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "cannot be read: No such file.*download it along with the model"),
        (lambda path: path.symlink_to("gone"), "cannot be read: No such file"),
        (lambda path: path.write_bytes(LFS), "is a Git LFS pointer. Run `git lfs pull`"),
        (lambda path: path.write_bytes(bytes(11)), "is truncated: it has 11 bytes of 12"),
        (os.mkdir, "is not a file"),
    ],
)
def test_a_weights_file_that_is_amiss_is_named(tmp_path, make, message):
    make(tmp_path / "w.bin")
    model = write(tmp_path, holding(external("w.bin", offset=8, length=4)))
    with pytest.raises(
        InvalidModel, match=r"w\.bin, which holds weights of model.onnx, " + message
    ):
        identify(model)


@pytest.mark.parametrize("location", ["{}/w.bin", "../w.bin", "a/../../w.bin", r"..\w.bin", "C:/w"])
def test_a_location_outside_the_models_folder_is_refused(tmp_path, location):
    (tmp_path / "w.bin").write_bytes(bytes(4))
    (tmp_path / "in/a").mkdir(parents=True)
    with pytest.raises(InvalidModel, match="outside its folder"):
        identify(write(tmp_path / "in", holding(external(location.format(tmp_path)))))


@pytest.mark.parametrize("tensor", [external(""), external("a\0b"), external("w", offset=-1)])
def test_a_senseless_location_is_refused(tmp_path, tensor):
    with pytest.raises(InvalidModel, match="does not say where the data of tensor 'w' is"):
        identify(write(tmp_path, holding(tensor)))


def test_subgraphs_nested_too_deeply_are_refused(tmp_path):
    graph = b""
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    (tmp_path / "deep.onnx").write_bytes(b"\x08\x0a" + field(7, graph))
    with pytest.raises(InvalidModel, match="nested more than 100 levels deep"):
        identify(tmp_path / "deep.onnx")


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"\x08\x0a" + field(7, b"", size=9), "the field at byte 2 is cut short"),
        (b"\x08\x0a" + field(7, field(1, b"", size=2)) + b"\x08\x0a", "at byte 4 is cut short"),
        (b"\x08" + b"\xff" * 11, "the number at byte 1 has no end"),
        (b"\x08\x0a" + bytes(64), "byte 2 does not begin a field"),
        (b"<!doctype html>", "byte 0 does not begin a field"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(tmp_path, content, fault):
    (tmp_path / "model.ONNX").write_bytes(content)
    with pytest.raises(InvalidModel, match=fault + ".*export it again"):
        identify(tmp_path / "model.ONNX")


@given(changes=st.dictionaries(st.integers(0, 10_000), st.integers(0, 255), max_size=4))
def test_any_damage_is_read_past_or_refused(tmp_path_factory, changes):
    content, locations = everywhere()
    folder, damaged = tmp_path_factory.getbasetemp(), bytearray(content)
    for location in locations:
        (folder / location).touch()
    for place, byte in changes.items():
        damaged[place % len(damaged)] = byte
    (folder / "fuzzed.onnx").write_bytes(damaged)
    try:
        found = identify(folder / "fuzzed.onnx").weights
    except InvalidModel:
        assert changes
    else:
        assert {path.name for path in found} <= set(locations)


def test_the_tensors_in_a_large_file_are_stepped_over(tmp_path):
    size, last = 1 << 30, field(5, external("w.bin").SerializeToString())
    data = field(9, b"", size)
    tensor = field(5, data, len(data) + size)
    (tmp_path / "w.bin").write_bytes(bytes(4))
    with (tmp_path / "large.onnx").open("wb") as file:
        file.write(b"\x08\x0a" + field(7, tensor, len(tensor) + size + len(last)))
        file.seek(size, os.SEEK_CUR)  # A hole, which takes no room on the disk.
        file.write(last)
    tracemalloc.start()
    try:
        assert identify(tmp_path / "large.onnx").weights == (tmp_path / "w.bin",)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_no_onnx_or_protobuf_package_is_needed(tmp_path):
    (tmp_path / "w.bin").write_bytes(bytes(4))
    script = (
        "import sys; sys.modules.update(onnx=None, google=None)\n"
        "import trt_async.backends.nvidia.building as b; print(b.identify(sys.argv[1]).weights[0])"
    )
    done = python("-c", script, write(tmp_path, holding(external("w.bin"))))
    assert done.stdout.strip() == str(tmp_path / "w.bin"), done.stderr


def test_the_inputs_are_read_without_the_weights_among_them(tmp_path):
    text = "g (float[n, -1, ?, 0, 300] x, float t, float[1] w) => (float y) { y = Add(t, w) }"
    path = save(tmp_path, text, w=np.ones(1, "f"))
    assert declared_inputs(path) == {"x": (-1, -1, -1, 0, 300), "t": ()}
