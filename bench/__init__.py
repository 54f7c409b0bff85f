"""Benchmarks of jaxce beside what its users would otherwise write."""
