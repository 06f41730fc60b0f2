"""Dictionaries, tokenizers and sentence splitting."""
