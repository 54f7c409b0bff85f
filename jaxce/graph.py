"""Message passing on graphs, a chunk of edges at a time."""

from jaxce._graph.fixed import edge_softmax, segment_reduce, send_u_recv, send_ue_recv, send_uv
from jaxce._graph.indices import Adjacency
from jaxce._graph.layout import NodeLayout
from jaxce._graph.learned import edge_attention, message_passing
from jaxce._graph.partition import Partition

__all__ = [
    "Adjacency",
    "NodeLayout",
    "Partition",
    "edge_attention",
    "edge_softmax",
    "message_passing",
    "segment_reduce",
    "send_u_recv",
    "send_ue_recv",
    "send_uv",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
