"""A training run: the epoch loop, updates, validation and resuming."""
