"""Decides how an op is split over a mesh, and runs its per-shard code there."""
