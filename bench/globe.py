"""Graphs to split: a weather model's grid and sphere, and one with a power law of degrees."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree


class Globe(NamedTuple):
    """The positions of both sets of nodes, `[nodes, 3]`, and three graphs' edges, `[2, E]`."""

    grid: np.ndarray
    sphere: np.ndarray
    to_sphere: np.ndarray
    on_sphere: np.ndarray
    to_grid: np.ndarray


def globe(latitudes: int, refinements: int) -> Globe:
    """Each point of the grid sends to its nearest node of the sphere, and hears from three.

    Both sets are in a scrambled order.
    """
    north, east = np.meshgrid(
        np.linspace(-np.pi / 2, np.pi / 2, latitudes),
        np.linspace(0, 2 * np.pi, 2 * latitudes - 2, endpoint=False),
    )
    grid = np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], -1)
    rng = np.random.default_rng(0)
    grid, (points, edges) = rng.permutation(grid.reshape(-1, 3)), icosphere(refinements)
    order = rng.permutation(len(points))
    nearest, ids = KDTree(points[order]).query(grid, 3)[1], np.arange(len(grid))
    to_sphere, to_grid = np.stack([ids, nearest[:, 0]]), np.stack([nearest.ravel(), ids.repeat(3)])
    return Globe(grid, points[order], to_sphere, order.argsort()[edges], to_grid)


def wedges(points: np.ndarray, devices: int) -> np.ndarray:
    """Each point's device, if each device has an equal share of the points by longitude."""
    rank = np.arctan2(points[:, 1], points[:, 0]).argsort().argsort()
    return rank * devices // len(points)


def power_law(nodes: int, edges: int) -> np.ndarray:
    """Edges `[2, E]` whose degrees fall off with exponent 2.25. Ids say nothing of neighbours."""
    rng = np.random.default_rng(0)
    weights = rng.permutation(np.arange(1, nodes + 1) ** -0.8)
    return rng.choice(nodes, (2, edges), p=weights / weights.sum())


@functools.cache
def icosphere(refinements: int) -> tuple[np.ndarray, np.ndarray]:
    """The points of a refined icosahedron, and the edges `[2, E]` of all its levels."""
    corners = [(0, a, b * (1 + 5**0.5) / 2) for a in (-1, 1) for b in (-1, 1)]
    points = np.concatenate([np.roll(corners, shift, 1) for shift in range(3)])
    near = np.isclose(np.linalg.norm(points[:, None] - points, axis=2), 2)
    triples = itertools.combinations(range(12), 3)
    faces = np.array([(a, b, c) for a, b, c in triples if near[a, b] & near[b, c] & near[a, c]])
    points, edges = points / np.linalg.norm(points[0]), []
    for level in range(refinements + 1):
        ends = np.sort([faces, np.roll(faces, -1, 1)], axis=0)
        keys, side = np.unique(ends[0] * len(points) + ends[1], return_inverse=True)
        sides = np.stack(np.divmod(keys, len(points)))
        edges += [sides, sides[::-1]]
        if level < refinements:
            (a, b, c), (ab, bc, ca) = faces.T, len(points) + side.reshape(faces.shape).T
            faces = np.concatenate([(a, ab, ca), (b, bc, ab), (c, ca, bc), (ab, bc, ca)], 1).T
            middles = points[sides].sum(0)
            points = np.vstack([points, middles / np.linalg.norm(middles, axis=1, keepdims=True)])
    return points, np.concatenate(edges, 1)
