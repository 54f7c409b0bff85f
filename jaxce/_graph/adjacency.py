"""The path under which a pickled `Adjacency` may name its class."""

from jaxce._graph.prepared.adjacency import Adjacency

__all__ = ["Adjacency"]
