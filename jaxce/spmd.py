"""Sharding rules, strategies and the planner: how an op will be split, before it runs."""

from jaxce._sharding.loss_rules import cross_entropy_rule, linear_cross_entropy_rule
from jaxce._sharding.merge import Layout

__all__ = ["Layout", "cross_entropy_rule", "linear_cross_entropy_rule"]
