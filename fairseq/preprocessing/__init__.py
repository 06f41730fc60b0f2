"""Building a data-bin from text files."""
