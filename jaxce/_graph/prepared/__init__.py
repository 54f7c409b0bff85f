"""Graphs that are prepared once on the host, and stand in for an op's indices."""
