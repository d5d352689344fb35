"""The rewrites, one a file. `pipeline` orders them."""
