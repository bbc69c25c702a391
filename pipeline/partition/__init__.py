"""Where to cut a model. It is pure: measurements come in as data."""
