"""The agent hosts, each a thin adapter over `square.delivery`.

hooks, hook_events   Claude Code and Codex, which run a command between the steps of a turn
watcher, subagents   the hook that wakes them, and what keeps a subagent from its parent's mail
plugin_receiver      OpenCode and Pi, whose plugins are the `.js` files here
mcp                  any other host
setup                installing, removing and checking the hooks and plugins
"""
