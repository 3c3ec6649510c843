"""Neighbouring libraries. Each module imports its own only when it is used."""
