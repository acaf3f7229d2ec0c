"""A norm on a sublayer's output and its addition to the residual stream, as in Gemma."""
