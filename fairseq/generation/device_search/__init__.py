"""Beam search that keeps its state on the device, and replays each step as a graph."""
