"""Meshes through VTK: their formats, their blocks, and the geometry of their cells."""
