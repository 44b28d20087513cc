"""The agent hosts, each a thin adapter over `square.delivery` that uses only what the host documents.

hooks       Claude Code and Codex, which run a command at their boundaries
resident    the NDJSON that the OpenCode and Pi plugins, in the `.js` files here, speak
mcp         anything else
setup       installing, removing and checking the hooks and plugins
"""
