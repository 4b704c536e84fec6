"""Runs a graph on pieces of a long signal, in bounded memory: docs/streams.md."""
