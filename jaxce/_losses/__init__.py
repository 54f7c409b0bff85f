"""The losses: their argument checks, per-shard mathematics and plain references."""
