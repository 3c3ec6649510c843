"""From the caller's arrays to a trained network: the epoch loop and all around it."""
