"""Runs a folder of designs: its cases, their records, and their forces."""
