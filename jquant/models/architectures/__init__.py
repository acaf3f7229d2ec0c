"""One file for each family of models: from its config.json to a `ModelSpec`. See `families`."""
