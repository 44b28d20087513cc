"""Square files of version 1, as the TypeScript program wrote them."""

import json
import sqlite3
from contextlib import closing

V1 = (
    "CREATE TABLE square_snapshot(id INTEGER PRIMARY KEY CHECK(id=1),\n"
    "  revision INTEGER NOT NULL CHECK(revision >= 0), state TEXT NOT NULL)"
)
LONG_NAME = "n" * 300
ROUTE = {"kind": "paseo", "location": "", "participant": "p", "sessionId": "s", "channel": "", "updatedAt": 1}


def old_state(**changes):
    return {
        "hardCap": None,
        "preamble": ["\ufdd00041 is no escape"],
        "warmup": [],
        "acts": [
            {"kind": "join", "actor": "Rei", "at": 1.5, "index": 1},
            {"kind": "join", "actor": LONG_NAME, "at": 2, "index": 2},
            {"kind": "read", "actor": "rei", "through": 1, "at": 3, "index": 3},
            {
                "kind": "say",
                "actor": "rei",
                "body": "\ud800\0",
                "mentions": [LONG_NAME],
                "at": 1e21,
                "index": 7,
            },
        ],
        "routes": [{**ROUTE, "address": {"\udc00": "\0"}, "\ud800": [{"\0": 1e300}]}],
        "runtime": {
            "nextActIndex": 9,
            "observations": {"ghost": {"act/8": {"state": "seen", "at": 5}}},
            "leases": {},
        },
        **changes,
    }


def write_v1(path, state=None, schema=V1, version=1, then=""):
    state = old_state() if state is None else state
    with closing(sqlite3.connect(path)) as file:
        file.executescript(f"PRAGMA application_id = 0x53515245; PRAGMA user_version = {version}; {schema}")
        text = state if isinstance(state, str) else json.dumps(state)
        file.execute("INSERT INTO square_snapshot (id, revision, state) VALUES (1, 12, ?)", [text])
        file.commit()
        file.executescript(then)
    return path
