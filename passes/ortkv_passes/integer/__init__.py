"""Lossy operators in integers, which replace those of a compiled bundle."""
