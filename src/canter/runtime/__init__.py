"""Compiled programs, their memory, and the threads that run them."""
