"""The graph on graphsurgeon: lossless load and save, scopes, the loop view and symbolic values."""
