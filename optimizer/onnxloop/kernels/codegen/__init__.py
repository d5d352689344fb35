"""Printing the kernel IR as C."""
