"""The graph ops: sweeps whose items are edges."""
