"""The benchmarks that run, and are timed. `python -m bench` is their command."""
