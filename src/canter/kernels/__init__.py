"""Loops and tiles. Nothing here knows of layers or of the graph."""
