"""Layers compose array operations, and know nothing of the compiler."""
