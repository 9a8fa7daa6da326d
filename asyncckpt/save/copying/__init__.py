"""Copies one checkpoint, ours or another tool's, into a run. It has no public name."""
