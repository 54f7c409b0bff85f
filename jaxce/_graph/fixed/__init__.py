"""The engine for the fixed kinds of message, each with a hand-written backward pass."""
