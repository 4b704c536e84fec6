"""Neighbour searches: the nearest k points, and the first k within a radius."""
