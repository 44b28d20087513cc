"""Trying the built package as a new user would."""
