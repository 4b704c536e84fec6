"""A cache's memory. Each `update` in the manifest has one `Holder` class, in a file of its own."""
