"""Exact chunking of query rows that meet only through sums: docs/passes.md."""
