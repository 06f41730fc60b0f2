"""Upstream's import path for `TransformerModel`. No module of this package imports it."""

from fairseq.hub import TransformerModel

__all__ = ["TransformerModel"]
