"""Answering a run's chunks on a Ray cluster. docs/clusters.md describes it."""
