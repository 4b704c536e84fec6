"""Compares the bundles of random graphs with their originals."""
