"""Complete networks, and the batch that they take as input."""
