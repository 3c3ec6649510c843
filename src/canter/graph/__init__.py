"""The graph of array operations and its backward pass. Nothing here has an address."""
