"""Plans: nodes, their keys, the graph that they form, and the walk over it. Nothing here does I/O."""
