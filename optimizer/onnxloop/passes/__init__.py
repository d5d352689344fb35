"""The rewrites, one a file. `pipeline` orders them, and `rewriting` has what a rule gets."""
