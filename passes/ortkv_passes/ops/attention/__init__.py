"""Attention, as one neutral operator and then as one that reads the cache in place."""
