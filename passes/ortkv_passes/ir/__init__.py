"""A graph of immutable values with symbolic shapes, simplified as it is built."""
