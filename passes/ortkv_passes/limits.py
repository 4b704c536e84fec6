"""Bounds on the compiler's work. Past one it refuses at once, or falls back to saving less."""

MAX_NODES = 500_000  # after inlining functions; refused
MAX_NESTING = 30  # subgraphs in subgraphs, or functions calling functions; refused
MAX_VALIDATED_NODES = 20_000  # larger graphs are not first loaded in ONNX Runtime, to save time
MAX_TILES = 128  # of one tensor; it is then computed whole
MAX_FOLDED = 4096  # elements of a folded constant; larger ones are left to the runtime
MAX_TRACKED_INTEGERS = 64  # elements of a tensor whose values are followed symbolically
MAX_LENGTH_TEXT = 400  # characters of a symbolic length; it is then read at run time
MAX_ROUNDS = 6  # of reading the graph again with the lengths found equal, and of probing
