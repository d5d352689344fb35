"""Rewrites of the kernel IR that every device shares."""
