"""A slow, obvious model of the square. It keeps one list, and answers every question by rereading it.

It knows names made of letters, digits, `_`, `-` and `/`; the recorded traces cover the rest.
"""

import re

NAME = r"[\w-]+(?:/[\w-]+)*"
WINDOW, GRACE, HOUR = 60_000, 90_000, 3_600_000


class Refused(Exception):
    def __init__(self, error, **facts):
        self.told = {"error": error, **facts}


def same(one, other):
    return one.lower() == other.lower()


def people(acts):
    """Return everyone who has acted, by their first spelling, with their last join or done."""
    found = {}
    for act in acts:
        found.setdefault(act["actor"], None)
        if act["kind"] in ("join", "done"):
            found[act["actor"]] = act["kind"]
    return found


def standing(acts):
    return [name for name, state in people(acts).items() if state == "join"]


def relations(acts):
    kept = []
    for act in acts:
        if act["kind"] == "done":
            kept = [old for old in kept if not (old["actor"] == act["actor"] and old["kind"] == "listen")]
        elif "target" in act:
            kept = [
                old
                for old in kept
                if not (old["actor"] == act["actor"] and same(old["target"], act["target"]))
            ]
            kept.append(act)
    return kept


def audience(acts, say):
    earlier = acts[: say["index"]]
    others = [name for name in standing(earlier) if name != say["actor"]]
    if say["bell"]:
        return dict.fromkeys(others, "bell")
    towards = {old["actor"]: old["kind"] for old in relations(earlier) if same(old["target"], say["actor"])}
    reached = dict.fromkeys(say["mentions"], "mention")
    if say["reply"] is not None:
        reached.setdefault(acts[say["reply"]]["actor"], "reply")
    for name in others:
        if towards.get(name) == "listen":
            reached.setdefault(name, "attention")
    return {
        name: route for name, route in reached.items() if name in others and towards.get(name) != "ignore"
    }


def tokens(body):
    prose = re.sub(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)", " ", body, flags=re.DOTALL)
    return re.findall(rf"(?<![A-Za-z0-9_/@-])@({NAME})", prose)


def index_in(id):
    if not re.fullmatch("act/(0|[1-9][0-9]*)", id):
        raise Refused("invalid_args")
    return int(id[4:])


class Model:
    def __init__(self, cap, throttle):
        self.cap, self.throttle = cap, throttle
        self.acts, self.receipts, self.revision, self.now = [], {}, 0, 0

    def step(self, at, op, name, args):
        self.now = at
        before = len(self.acts), len(self.receipts)
        try:
            told = getattr(self, op)(
                name, **{key.replace("from", "from_"): value for key, value in args.items()}
            )
        except Refused as refusal:
            return refusal.told | ({"activity_unsent": True} if op == "express" else {})
        changed = before != (len(self.acts), len(self.receipts))
        self.revision += changed
        return told | ({"changed": changed} if op == "catch" else {})

    def join(self, name, takeover=False):
        name = self.spelling(name) or name
        if name in standing(self.acts):
            if not takeover:
                return {"name": name, "index": None}
            self.land("done", name)
        return {"name": name, **self.land("join", name)}

    def done(self, name):
        return self.land("done", self.here(name))

    def hold(self, name, reason=""):
        return self.land("hold", self.here(name), body=reason.strip()) | {"reason": reason.strip()}

    def resume(self, name):
        return self.land("resume", self.here(name))

    def listen(self, name, target, kind="listen"):
        self.member(name)
        self.spelling(target)
        name = self.here(name)
        own = [old for old in relations(self.acts) if old["actor"] == name and old["kind"] == kind]
        if any(same(old["target"], target) for old in own):
            return {"index": None}
        if kind == "listen" and len(own) == 10:
            raise Refused("invalid_args")
        return self.land(kind, name, target=target)

    def ignore(self, name, target):
        return self.listen(name, target, "ignore")

    def express(self, name, body, mentions=(), no_mention=False, bell=False, reply=None, force=False):
        reply = reply and index_in(reply)
        name = self.member(name)
        if not body.strip():
            raise Refused("invalid_args")
        mentions = self.mentioned(mentions, [] if no_mention else tokens(body), bell)
        if reply is not None and reply >= len(self.acts):
            raise Refused("invalid_args")
        self.here(name)
        self.check_floor(name, bell)
        unread = self.unread(name)
        if not force and unread and min(self.now - say["at"] for say in unread) > GRACE:
            raise Refused("behind", pending=len(unread), summaries=self.summaries(unread))

        told = self.land("say", name, body=body, mentions=mentions, bell=bell, reply=reply)
        reached = audience(self.acts, self.acts[-1])
        told |= {"mentions": mentions, "audience": [{"name": n, "route": r} for n, r in reached.items()]}
        if reply is not None and self.acts[reply]["actor"] not in standing(self.acts):
            told["reply_author_not_here"] = self.acts[reply]["actor"]
        return told

    def mentioned(self, explicit, scanned, bell):
        here, found = standing(self.acts), []
        for typed in explicit:
            if self.spelling(typed) not in here:
                raise Refused("invalid_args", reason="not_standing")
            found.append(self.spelling(typed))
        for token in scanned:
            fits = [name for name in here if re.match(f"(?i:{re.escape(name)})(?![A-Za-z0-9_/-])", token)]
            if not fits and not bell:
                raise Refused("invalid_args", reason="unmatched_mention")
            found += sorted(fits, key=len)[-1:]
        if bell and found:
            raise Refused("invalid_args", reason="bell_mention_conflict")
        return list(dict.fromkeys(found))

    def check_floor(self, name, bell):
        if hold := self.holding():
            raise Refused("held", holder=hold["actor"], hold_reason=hold["body"])
        if self.is_capped(name):
            raise Refused("capped")
        bells = [say["at"] for say in self.says(name) if say["bell"] and say["at"] > self.now - HOUR]
        if bell and bells:
            raise Refused("bell_quota", retry_after_ms=max(bells) + HOUR - self.now)
        recent = sorted(say["at"] for say in self.says() if say["at"] > self.now - WINDOW)
        if self.throttle and len(recent) >= self.throttle:
            raise Refused("throttled", retry_after_ms=recent[-self.throttle] + WINDOW - self.now)

    def summaries(self, unread):
        found = []
        for sender in {say["actor"] for say in unread}:
            says = [say for say in unread if say["actor"] == sender]
            previews = [{"index": say["index"], "number": says.index(say) + 1} for say in says[-3:]]
            age = min(self.now - say["at"] for say in says)
            found.append({"name": sender, "count": len(says), "age_ms": age, "previews": previews})
        return sorted(found, key=lambda summary: (summary["age_ms"], summary["name"].lower()))

    def catch(self, name, id=None, from_=None, mention=None, limit=None):
        name = self.known(name)
        if limit is not None and not 1 <= limit <= 100:
            raise Refused("invalid_args")
        if id is not None and (from_, mention, limit) != (None, None, None):
            raise Refused("invalid_args")

        def wanted():
            return [
                say["index"]
                for say in self.unseen(name)
                if from_ is None or any(same(sender, say["actor"]) for sender in from_)
                if not mention or audience(self.acts, say)[name] != "attention"
            ]

        caught = wanted()[: limit or 10] if id is None else [index_in(id)]
        if not set(caught) <= {say["index"] for say in self.directed(name)}:
            exists = caught[0] < len(self.acts)
            raise Refused("invalid_args", reason="not_addressed", activity_id=id, activity_exists=exists)
        for index in caught:
            self.receipts.setdefault((name, index), self.now)
        return {"caught": caught, "remaining": len(wanted()), "cursor": self.cursor(name)}

    def history(
        self, name, limit=10, order="asc", before=None, after=None, from_=None, mention=None, fixed=None
    ):
        if before and after:
            raise Refused("invalid_args")
        acts = self.acts[index_in(after) + 1 if after else 0 : index_in(before) if before else None]
        if from_ is not None:
            senders = [self.known(sender) for sender in from_]
            acts = [act for act in acts if act["actor"] in senders]
        if mention is not None:
            reached = self.directed(self.known(mention))
            acts = [act for act in acts if act in reached]
        if fixed:
            public = [act for act in acts if act["kind"] in ("say", "done")]
            texts = [f"act/{act['index']}\0{act['actor']}\0{act.get('body', '')}".lower() for act in public]
            acts = [act for act, text in zip(public, texts, strict=True) if fixed.lower() in text]
        page = [act["index"] for act in (acts[:limit] if after else acts[-limit:])]
        return {"indexes": page[::-1] if order == "desc" else page}

    def land(self, kind, actor, **fields):
        self.acts.append({"index": len(self.acts), "at": self.now, "kind": kind, "actor": actor, **fields})
        return {"index": len(self.acts) - 1}

    def spelling(self, typed):
        if not re.fullmatch(NAME, typed):
            raise Refused("invalid_name")
        return next((name for name in people(self.acts) if same(name, typed)), None)

    def known(self, typed):
        if self.spelling(typed) is None:
            raise Refused("invalid_args", reason="never_joined")
        return self.spelling(typed)

    def member(self, typed):
        if self.spelling(typed) is None:
            raise Refused("not_joined")
        return self.spelling(typed)

    def here(self, typed):
        if self.member(typed) not in standing(self.acts):
            raise Refused("already_done")
        return self.member(typed)

    def says(self, name=None):
        return [act for act in self.acts if act["kind"] == "say" and name in (None, act["actor"])]

    def is_capped(self, name):
        return self.cap is not None and len(self.says(name)) >= self.cap

    def holding(self):
        changes = [act for act in self.acts if act["kind"] in ("hold", "resume")]
        return changes[-1] if changes and changes[-1]["kind"] == "hold" else None

    def joined_at(self, name):
        return max(act["index"] for act in self.acts if act["kind"] == "join" and act["actor"] == name)

    def directed(self, name):
        return [say for say in self.says() if name in audience(self.acts, say)]

    def unseen(self, name):
        return [say for say in self.directed(name) if (name, say["index"]) not in self.receipts]

    def cursor(self, name):
        cursor, unseen = self.joined_at(name), self.unseen(name)
        while cursor + 1 < len(self.acts) and self.acts[cursor + 1] not in unseen:
            cursor += 1
        return cursor

    def unread(self, name):
        cursor = self.cursor(name)
        return [say for say in self.directed(name) if say["index"] > cursor]

    def person(self, name):
        own = [act for act in self.acts if act["actor"] == name]
        seen = {index: at for (owner, index), at in self.receipts.items() if owner == name}
        joined, joined_at, unseen = name in standing(self.acts), self.joined_at(name), self.unseen(name)
        pending = [say["index"] for say in unseen if joined and say["index"] > joined_at]
        witnessed = self.acts[joined_at : max([own[-1]["index"], *seen]) + 1]
        peers = [state for peer, state in people(self.acts).items() if peer != name]
        active_at = max(act["at"] for act in own)
        return {
            "name": name,
            "first_index": own[0]["index"],
            "joined": joined,
            "done": not joined,
            "say_count": len(self.says(name)),
            "last_active_at": active_at,
            "last_join_index": joined_at,
            "cursor": self.cursor(name),
            "behind": len(self.unread(name)),
            "pending": pending,
            "unseen": [say["index"] for say in unseen],
            "presence_anchor": max(
                (a["index"] for a in witnessed if a["kind"] in ("say", "done")), default=-1
            ),
            "terminal": "capped" if self.is_capped(name) else "quorum" if set(peers) == {"done"} else None,
            "status": {
                "presence": "active" if joined else "done",
                "last_active_at": max([active_at, *seen.values()]) if joined else active_at,
                "unread": len(self.unread(name)) if joined else 0,
                "pending": len(pending),
            },
        }

    def state(self, at):
        hold = self.holding()
        return {
            "at": at,
            "revision": self.revision,
            "next_index": len(self.acts),
            "hold": hold and {"actor": hold["actor"], "reason": hold["body"], "at": hold["at"]},
            "attention": [
                {
                    "listener": act["actor"],
                    "target": act["target"],
                    "kind": act["kind"],
                    "since_index": act["index"],
                }
                for act in relations(self.acts)
            ],
            "receipts": [{"owner": o, "index": i, "at": at} for (o, i), at in sorted(self.receipts.items())],
            "roster": [self.person(name) for name in people(self.acts)],
        }
