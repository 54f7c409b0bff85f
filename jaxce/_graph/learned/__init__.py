"""The engine for messages that a function of the caller's computes."""
