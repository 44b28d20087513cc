"""Opening a square and reading it: status, history, search and streams. Nothing here marks a say as seen."""
