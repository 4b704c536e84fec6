"""ortkv beside its rivals, each in a process of its own."""
