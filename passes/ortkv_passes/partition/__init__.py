"""Divides a separated program into `prime` and `query`, with the cache between them."""
