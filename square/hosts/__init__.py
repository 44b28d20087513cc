"""The agent hosts, each a thin adapter over `square.delivery` that uses only what the host documents.

hooks             Claude Code and Codex, which run a command between the steps of a turn
plugin_receiver   OpenCode and Pi, whose plugins are the `.js` files here
mcp               any other host
setup, settings   installing, removing and checking the hooks and plugins
"""
