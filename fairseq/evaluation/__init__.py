"""Scoring translations, and comparing systems on every direction."""
