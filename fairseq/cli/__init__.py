"""The commands: they parse arguments into a config, call `fairseq.api`, and print its result."""
