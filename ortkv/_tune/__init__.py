"""Measures lossy settings on a user's own inputs, for `ortkv tune`."""
