"""From the graph to kernels: layouts, fusion, the order of work, and where threads meet."""
