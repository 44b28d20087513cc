"""The journal in one SQLite file, through APSW."""
