"""From the graph to the kernel IR: fusion groups, their statements, and the calls that replace them."""
