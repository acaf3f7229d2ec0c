"""A gated delta net: one whole decoding step, and the delta rule for the tokens of a prompt."""
