"""Fusion groups and whole loops, compiled into one custom-op library."""
