"""The programs that are only compiled, for hardware that need not be present."""
