"""Model files, their external data, and the limits on both."""
