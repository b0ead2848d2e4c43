"""The same as `dondo train`, as a script for `python` or `accelerate launch`."""

import sys

from dondo.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
