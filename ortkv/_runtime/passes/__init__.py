"""Runs rows that meet through sums in chunks, as `Manifest.passes` describes."""
