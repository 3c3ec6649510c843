"""Scalar expressions: traced from NumPy code, simplified, differentiated and expanded."""
