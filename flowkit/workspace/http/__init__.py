"""The guarded HTTP service.

`service` follows a request through its `redirects`. Each request on the way passes through `transport`,
which checks its `grants`, sends it along one of its `routes` within the `deadline`, and limits the size
of the response's `body`.
"""

from journal.common.extras import needs_extra

try:
    from flowkit.workspace.http.service import Http as Http
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(needs_extra("step().http", "http"), name=error.name) from error
