"""Languages, language tokens and the adapter registry, which together resolve a `Direction`."""
