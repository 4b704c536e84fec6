"""Writes a finished program as files and a manifest. It decides nothing."""
