"""Whole jobs: files in and out, meshes, and Ray."""
