import hypothesis
import numpy as np
from hypothesis import strategies as st

from jquant.formats import bitstream


@hypothesis.settings(max_examples=100)
@hypothesis.given(
    st.sampled_from([2, 3, 4, 8]), st.lists(st.integers(0, 255), min_size=1, max_size=99)
)
def test_a_stream_is_one_little_endian_integer(bits, values):
    fields = [value % 2**bits for value in values]
    number = sum(field << (i * bits) for i, field in enumerate(fields))
    size = 4 * -(-len(fields) * bits // 32)
    words = np.frombuffer(number.to_bytes(size, "little"), "<i4")[None]
    np.testing.assert_array_equal(bitstream.pack(np.array([fields]), bits), words)
    np.testing.assert_array_equal(bitstream.unpack(words, bits, len(fields)), [fields])
