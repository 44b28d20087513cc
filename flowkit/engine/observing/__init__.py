"""Telling observers what has become of runs and attempts, without ever waiting for them."""
