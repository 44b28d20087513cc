"""Declaring actions and flows. Nothing here knows an engine; `runtime` is the port to one."""
