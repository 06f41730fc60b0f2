"""The layers of every model. They operate on packed tokens, [tokens, width]."""
