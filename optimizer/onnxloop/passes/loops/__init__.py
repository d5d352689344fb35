"""Raising and re-rolling loops, and their induction variables, carries, slices and stacks."""
