"""Writes the files that the repository stores, but that are not source."""
