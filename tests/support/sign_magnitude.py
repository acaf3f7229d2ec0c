"""The made-up encoding of the guide "Add a weight type"."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import ENCODINGS, Encoding

NAME = "sign-magnitude"  # Bit 3 of a code is its sign, and bits 0 to 2 are its magnitude.
VALUES = np.array([*range(8), *range(0, -8, -1)], np.float64)


def sign_magnitude(codes):
    magnitude = (codes & 7).astype(jnp.float32)
    return jnp.where(codes >= 8, -magnitude, magnitude)


def sign_magnitude_decoder():
    """The class is made in a function, since its imports need a jax that has the kernels."""
    from pallas_kernels.mosaic import ptx
    from pallas_kernels.mosaic.decoders import Decoder
    from pallas_kernels.mosaic.floats import BOTH

    class SignMagnitudeDecoder(Decoder):
        def unscaled(self, j):
            word, place = self.find_codes(j)
            codes = ptx.integer(word) >> place
            # A power of two whose last place is worth 1 reads as itself plus the magnitude.
            bias = self.math.constant(2.0 ** jnp.finfo(self.dtype).nmant)
            magnitudes = self.math.sub((codes & (7 * BOTH)) | bias, bias)
            return ptx.raw(ptx.integer(magnitudes) | ((codes & (8 * BOTH)) << 12))

    return SignMagnitudeDecoder


def register(setitem, with_decoder=True):
    setitem(ENCODINGS, NAME, Encoding(sign_magnitude, bits=(4,)))
    if with_decoder:
        from pallas_kernels.mosaic.decoders import DECODERS

        setitem(DECODERS, NAME, sign_magnitude_decoder())
