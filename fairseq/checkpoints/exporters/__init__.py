"""Writing a model as a directory that another library loads. `directory.py` is the entry point."""
