"""The compiler: a graph in, `prime` and `query` graphs out."""
