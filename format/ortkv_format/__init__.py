"""The bundle format, which the compiler writes and the runtime reads. It needs NumPy only.

It is private to ortkv. docs/bundle.md describes the files.
"""
