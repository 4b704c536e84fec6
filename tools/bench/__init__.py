"""Measurements, which print the tables of the docs."""
