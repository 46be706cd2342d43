"""`python -m unistep` is the `unistep` command."""

import sys

from unistep._cli import main

if __name__ == "__main__":
    sys.exit(main())
