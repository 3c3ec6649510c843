"""One module for each section. `tables(options)` only declares cases, and must be quick."""
