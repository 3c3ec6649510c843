"""The programs of a network: their graphs, their cache, and running them on arrays."""
