"""Each eviction policy with and without TwinKV repair."""
