"""The rules that every read and write shares: names and ids, mentions, who may act, and topics."""
