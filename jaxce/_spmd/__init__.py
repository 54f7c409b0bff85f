"""Answers before a run: legal strategies, the best split, and what a compiled program moves."""
