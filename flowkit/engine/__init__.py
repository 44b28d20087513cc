"""The engine: it owns runs, walks their plans, runs their steps and records all of it."""
