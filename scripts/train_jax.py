"""Equivalent to `jaxnmt train`."""

import sys

from jaxnmt.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
