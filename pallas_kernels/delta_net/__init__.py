"""One decoding step of a gated delta net: the convolution, the state update and the gated norm."""
