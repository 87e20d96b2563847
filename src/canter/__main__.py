"""`python -m canter` is the `canter` command."""

import sys

from canter.cli import main

if __name__ == "__main__":
    sys.exit(main())
