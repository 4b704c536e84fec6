"""Lossy cache compression: a policy chooses keys, TwinKV may repair that, and others merge."""
