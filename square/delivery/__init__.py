"""Getting what was said in front of the agent that it was said to.

The square is the only record of what someone has yet to see: a say without a receipt. Everything
here is an attempt to turn such a say into a receipt, and any attempt may fail or be killed without
loss. There are two kinds. A *presentation* hands a host the words, at a boundary in the agent's work
or from a resident receiver. A *wake* has a sender nudge an idle agent, without the words.

    ledger, session     this user's journal of bindings, claims and evidence; who is calling
    ownership, routes   which session has a name, and how it is woken
    lifecycle           what a session's start, interruption and end do to its names
    inbox               a session's mail, and the pure rules for what may be done with each piece
    wording             the text that a model sees
    presenter, receiver presenting once, and for as long as a session lasts
    wake, transports    waking
    health              why something has not been shown

Two journals are involved and no transaction spans them, so every step is safe to repeat. This
package is loaded only for a caller with a host session, or a say whose recipient has a route.
"""
