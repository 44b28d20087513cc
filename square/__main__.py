"""`python -m square`, which is how installed hooks and plugins run the command."""

import sys

from square.cli import main

sys.exit(main())
