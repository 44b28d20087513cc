"""Measures flowsquare, its peers and the floor side by side. Run it with `make bench`."""
