"""The passes of the target `cuda`. docs/cuda-target.md says what they make of a graph."""
