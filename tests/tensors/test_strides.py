import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trt_async.tensors.strides import corner

axes = st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(0, 2))


@given(st.lists(axes, min_size=1, max_size=5))
def test_the_copies_move_the_corner_and_nothing_else(sizes):
    box = tuple(size for size, _, _ in sizes)
    target = np.zeros([size + more for size, more, _ in sizes], np.int16)
    shape = [size + more for size, _, more in sizes]
    source = np.arange(1, 1 + np.prod(shape), dtype=np.int16).reshape(shape)
    expected, where = target.copy(), tuple(map(slice, box))
    expected[where] = source[where]

    into, out_of = (array.reshape(-1).view(np.uint8) for array in (target, source))
    for copy in corner(target.shape, source.shape, box, 2):
        for row in range(copy.height):
            to, at = copy.target + row * copy.target_pitch, copy.source + row * copy.source_pitch
            into[to : to + copy.width] = out_of[at : at + copy.width]
    np.testing.assert_array_equal(target, expected)


def test_padding_on_one_axis_takes_one_copy():
    assert len(list(corner((32, 3, 64, 80), (32, 3, 50, 80), (32, 3, 50, 80), 4))) == 1
