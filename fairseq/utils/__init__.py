"""Code that is not specific to translation: files, logging, ragged arrays, processes and serialization."""
