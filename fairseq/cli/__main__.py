"""`python -m fairseq.cli train ...` is `fairseq-train ...`, for torchrun and for a checkout that is not installed."""

import sys

from fairseq.cli.main import PROGRAM_NAMES, run_program

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PROGRAM_NAMES:
        sys.exit(f"usage: python -m fairseq.cli {{{','.join(PROGRAM_NAMES)}}} [flags]")
    sys.exit(run_program(sys.argv.pop(1)))
