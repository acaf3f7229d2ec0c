"""Finding, loading, saving and caching checkpoints."""
