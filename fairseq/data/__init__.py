"""Data-bins, corpora and batch samplers."""
