"""fairseq-serve: the HTTP server."""
