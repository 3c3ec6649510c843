"""Activators and losses: formulas with names and settings."""
