"""Checkpoint files: their format, safe loading, atomic saving and retention."""
