#!/usr/bin/env python3
"""fairseq-average-checkpoints, under upstream's name for it."""

import sys

from fairseq.cli.main import run_program

if __name__ == "__main__":
    sys.exit(run_program("average_checkpoints"))
