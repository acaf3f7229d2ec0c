"""Products and lookups on packed weights, with their rules for grad, vmap and meshes."""
