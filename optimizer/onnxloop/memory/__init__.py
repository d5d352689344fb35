"""How long values live, in which order nodes run, and the memory that follows from both."""
