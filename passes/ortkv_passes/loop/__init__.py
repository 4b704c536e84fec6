"""Models that keep their own cache, whose loop is found and then taken out."""
