"""The `shardfit` command."""

import os
import sys

from shardfit._program import PROGRAM


def main() -> None:
    os.execv(PROGRAM, ["shardfit", *sys.argv[1:]])


if __name__ == "__main__":
    main()
