"""Inline tags: parsing XML and HTML fragments, and placing their tags in a translation."""
