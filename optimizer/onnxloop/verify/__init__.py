"""The check: inputs that the original accepts, a child process to run them in, and the comparison."""
