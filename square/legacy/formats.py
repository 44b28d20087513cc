"""The tables of the two older formats. Both are fixed: their own program refuses any difference."""

import json

from projections.square.model import name_key

V1 = """
CREATE TABLE square_snapshot (
  id INTEGER PRIMARY KEY CHECK (id = 1),
  revision INTEGER NOT NULL CHECK (revision >= 0),
  state TEXT NOT NULL
);
"""

V2 = """
CREATE TABLE square_meta (
  id INTEGER PRIMARY KEY CHECK (id = 1),
  revision INTEGER NOT NULL CHECK (revision BETWEEN 0 AND 9007199254740991),
  next_act_index INTEGER NOT NULL CHECK (next_act_index BETWEEN 0 AND 9007199254740991),
  hard_cap INTEGER CHECK (hard_cap BETWEEN 1 AND 9007199254740991),
  throttle_per_minute INTEGER CHECK (throttle_per_minute BETWEEN 1 AND 9007199254740991),
  preamble_json TEXT NOT NULL CHECK (json_valid(preamble_json)),
  warmup_json TEXT NOT NULL CHECK (json_valid(warmup_json))
);
CREATE TABLE activities (
  act_index INTEGER PRIMARY KEY CHECK (act_index BETWEEN 0 AND 9007199254740991),
  at REAL NOT NULL,
  kind TEXT NOT NULL CHECK (kind IN ('join','done','say','hold','resume','read','listen','ignore')),
  actor_json TEXT COLLATE BINARY,
  actor_key_json TEXT COLLATE BINARY,
  reach TEXT CHECK (reach = 'bell'),
  reply_index INTEGER CHECK (reply_index >= 0 AND reply_index < act_index),
  payload_json TEXT NOT NULL CHECK (json_valid(payload_json)),
  CHECK ((actor_json IS NULL) = (actor_key_json IS NULL)),
  CHECK (kind IN ('hold','resume') OR actor_json IS NOT NULL),
  CHECK (kind = 'say' OR (reach IS NULL AND reply_index IS NULL))
);
CREATE INDEX activity_kind_index ON activities(kind, act_index);
CREATE INDEX activity_actor_index ON activities(actor_key_json, act_index);
CREATE INDEX activity_say_actor_index ON activities(actor_key_json, act_index) WHERE kind='say';
CREATE INDEX activity_say_time ON activities(at, act_index) WHERE kind='say';
CREATE INDEX activity_bell_actor_time ON activities(actor_key_json, at, act_index) \
WHERE kind='say' AND reach='bell';

CREATE TABLE receipts (
  owner_json TEXT COLLATE BINARY NOT NULL,
  act_index INTEGER NOT NULL CHECK (act_index BETWEEN 0 AND 9007199254740991),
  at REAL NOT NULL,
  PRIMARY KEY (owner_json, act_index)
) WITHOUT ROWID;
CREATE INDEX receipt_owner_time ON receipts(owner_json, at);
CREATE TABLE catch_leases (
  owner_json TEXT COLLATE BINARY PRIMARY KEY NOT NULL,
  lease_id_json TEXT NOT NULL,
  heartbeat_at REAL NOT NULL,
  expires_at REAL NOT NULL CHECK (expires_at >= heartbeat_at),
  filter_json TEXT CHECK (filter_json IS NULL OR json_valid(filter_json))
) WITHOUT ROWID;

CREATE TABLE routes (
  position INTEGER PRIMARY KEY CHECK (position >= 0),
  participant_key_json TEXT COLLATE BINARY NOT NULL,
  session_json TEXT COLLATE BINARY NOT NULL,
  kind TEXT NOT NULL CHECK (kind IN ('opencode-server','codex-queue','claude-native','paseo')),
  updated_at REAL NOT NULL,
  payload_json TEXT NOT NULL CHECK (json_valid(payload_json))
);
CREATE INDEX route_participant ON routes(participant_key_json, position);
CREATE INDEX route_session ON routes(session_json, position);

CREATE TABLE participants (
  name_key_json TEXT COLLATE BINARY PRIMARY KEY NOT NULL,
  name_json TEXT NOT NULL,
  first_index INTEGER NOT NULL UNIQUE,
  joined INTEGER NOT NULL CHECK (joined IN (0,1)),
  done INTEGER NOT NULL CHECK (done IN (0,1)),
  say_count INTEGER NOT NULL CHECK (say_count >= 0),
  last_active_at REAL,
  last_join_index INTEGER,
  CHECK (NOT (joined=1 AND done=1))
) WITHOUT ROWID;
CREATE TABLE attention (
  listener_key_json TEXT COLLATE BINARY NOT NULL,
  target_key_json TEXT COLLATE BINARY NOT NULL,
  target_json TEXT NOT NULL,
  kind TEXT NOT NULL CHECK (kind IN ('listen','ignore')),
  since_index INTEGER NOT NULL,
  PRIMARY KEY (listener_key_json, target_key_json)
) WITHOUT ROWID;
CREATE INDEX attention_target ON attention(target_key_json, kind, listener_key_json);
CREATE TABLE landed_audience (
  act_index INTEGER NOT NULL,
  recipient_key_json TEXT COLLATE BINARY NOT NULL,
  recipient_order INTEGER NOT NULL CHECK (recipient_order >= 0),
  route TEXT NOT NULL CHECK (route IN ('mention','reply','attention','bell')),
  PRIMARY KEY (act_index, recipient_key_json),
  UNIQUE (act_index, recipient_order)
) WITHOUT ROWID;
CREATE INDEX audience_recipient ON landed_audience(recipient_key_json, act_index);
"""

SCHEMAS = {1: V1, 2: V2}
"""By `user_version`."""


def to_json(value: object) -> str:
    """Return a value as the `_json` columns hold it."""
    # Python's escape for a lone surrogate is also JSON's.
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace").decode()


def key_json(name: str) -> str:
    """Return a name as the `_key_json` columns hold it."""
    return to_json(name_key(name))
