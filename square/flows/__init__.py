"""Flows that speak, ask and listen in the square that shares their journal."""

from square.flows.asking import ask_in_square
from square.flows.links import activities_of, origin_of
from square.flows.listening import on_mention
from square.flows.speaking import Said, say

__all__ = ["Said", "activities_of", "ask_in_square", "on_mention", "origin_of", "say"]
