"""The one primitive under every op: read rows, apply a function to a chunk, add up the results."""
