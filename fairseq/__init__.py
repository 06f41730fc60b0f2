"""Translation models and their adapters, behind fairseq's commands and files."""

__version__ = "0.6.0"
