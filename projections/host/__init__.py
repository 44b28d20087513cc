"""One user's host ledger: which agent session has which name, and what was tried to reach it.

A square says what was said to whom, and may be shared by many users and machines. The ledger is the
part that is true only here. It forgets after a week, and losing it loses no words.
"""

from projections.host.binding_index import binding, bindings_in, bindings_of
from projections.host.evidence_index import evidence, releases
from projections.host.projection import PROJECTION, record

__all__ = ["PROJECTION", "binding", "bindings_in", "bindings_of", "evidence", "record", "releases"]
