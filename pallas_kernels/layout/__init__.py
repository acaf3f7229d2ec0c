"""How a quantized weight is stored and what it means, in plain jnp."""
