"""Folding, common subexpressions, dead code and branches."""
