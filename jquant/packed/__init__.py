"""A quantized weight as plain data: packing, padding, sharding and serialization."""
