"""The same as `dondo eval`, as a script for `python`."""

import sys

from dondo.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
