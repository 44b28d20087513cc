"""The databases that can hold a journal. Each is imported when a location first names it."""
