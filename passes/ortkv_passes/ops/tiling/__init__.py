"""Large intermediates, computed a tile of rows at a time. docs/tiling.md says which."""
