"""Sharded cross-entropy losses and graph message passing for JAX."""

__version__ = "0.1.0"
