"""Message passing on graphs, a chunk of edges at a time."""

from jaxce._graph.fixed.ops import edge_softmax, segment_reduce, send_u_recv, send_ue_recv, send_uv
from jaxce._graph.learned.ops import edge_attention, message_passing
from jaxce._graph.prepared.adjacency import Adjacency
from jaxce._graph.prepared.partition import Partition

__all__ = [
    "Adjacency",
    "Partition",
    "edge_attention",
    "edge_softmax",
    "message_passing",
    "segment_reduce",
    "send_u_recv",
    "send_ue_recv",
    "send_uv",
]
