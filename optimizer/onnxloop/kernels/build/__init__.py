"""From sources to a library."""
