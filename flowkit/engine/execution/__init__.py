"""One run, from its claim until it leaves the worker."""
