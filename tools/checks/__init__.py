"""Checks of correctness that are too long for the tests, or need a GPU."""
