"""Checks, and the ways around limits of JAX and XLA, which every op uses."""
