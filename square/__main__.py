"""`python -m square`, which is how installed hooks and plugins run the command."""

from square.cli import main

main()
