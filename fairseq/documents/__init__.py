"""The file formats of translation memories, documents and glossaries."""
