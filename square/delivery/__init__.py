"""Getting what was said in front of the agent that it was said to.

The square is the only record of what someone has yet to see: a say without a receipt. Everything
here is an attempt to get such a say its receipt, and any attempt may fail or be killed without loss.
There are two kinds. A *presentation* gives an agent host the text, from a hook or a plugin's receiver.
A *wake* runs the host's own command to start a turn in an idle agent, and carries none of the text.

    ledger, session     this user's journal of bindings, claims and attempts; who is calling
    state               what a session is doing
    ownership, routes   which session has a name, and how it is woken
    tickets             names that were joined through MCP
    lifecycle           what a session's start, interruption and end do to its names
    turns, tool_calls   what the events of a turn mean
    brake               what keeps agents from waking each other for ever
    inbox               a session's mail (its unseen says), and what may be done with each
    wording             the text that a model sees
    mail_watcher        waiting for mail, for as long as a session lasts
    presenter, receiver presenting once, and whenever the mail watcher finds mail
    wake, transports    waking
    health              why something has not been shown

Two journals are involved and no transaction spans them, so every step is safe to repeat. This
package is loaded only for a caller in an agent's session, or a say whose recipient has a route.
"""
