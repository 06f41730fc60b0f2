"""Run several commands in one process, which imports torch once. Standard input is a JSON list of argument lists."""

import json
import sys

from fairseq.cli.main import run_program

for command, *arguments in json.load(sys.stdin):
    status = run_program(command, arguments)
    if status:
        sys.exit(status)
