"""Sharding rules, strategies and the planner: how an op will be split, before it runs."""

from jaxce._mesh.graph_rules import send_ue_recv_rule
from jaxce._mesh.loss_rules import (
    cross_entropy_rule,
    label_smooth_grad_rule,
    label_smooth_rule,
    linear_cross_entropy_rule,
)
from jaxce._mesh.rules import Layout, elementwise_rule
from jaxce._spmd.estimates import Hardware
from jaxce._spmd.hlo import Collective, collectives
from jaxce._spmd.planner import Candidate, Plan, plan
from jaxce._spmd.strategies import Cost, Strategy, loss_strategies, loss_strategy

__all__ = [
    "Candidate",
    "Collective",
    "Cost",
    "Hardware",
    "Layout",
    "Plan",
    "Strategy",
    "collectives",
    "cross_entropy_rule",
    "elementwise_rule",
    "label_smooth_grad_rule",
    "label_smooth_rule",
    "linear_cross_entropy_rule",
    "loss_strategies",
    "loss_strategy",
    "plan",
    "send_ue_recv_rule",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
