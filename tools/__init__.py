"""Programs for developers, which are not installed. Run them from the root of the clone."""
