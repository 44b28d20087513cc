"""Flows that speak, ask, hand out tasks and listen in the square that shares their journal."""

from square.flows.answering import answering
from square.flows.asking import ask_in_square
from square.flows.assigning import task_in_square
from square.flows.links import activities_of, origin_of
from square.flows.listening import on_mention
from square.flows.speaking import Said, say

__all__ = [
    "Said",
    "activities_of",
    "answering",
    "ask_in_square",
    "on_mention",
    "origin_of",
    "say",
    "task_in_square",
]
