"""Import upstream once, then run every request from stdin in a forked process. Run this with upstream's interpreter.

A request is one line with a JSON list: the command name and its arguments. The response is one line with the exit
status. The command's stdout and stderr go to the files `out` and `err` in the working directory.
"""

import importlib
import json
import logging
import os
import sys
import traceback

from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask

# In 0.12.3 this task fails because it reads `self.args`, while its base class sets only `self.cfg`.
TranslationFromPretrainedBARTTask.args = property(lambda task: task.cfg)


def run_command(command, arguments):
    """Run an upstream command with redirected output and return its exit status."""
    for descriptor, filename in ((1, "out"), (2, "err")):
        os.dup2(os.open(filename, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    logging.basicConfig(level=logging.INFO, stream=sys.stdout, force=True)
    sys.argv = [command, *arguments]
    try:
        importlib.import_module(f"fairseq_cli.{command}").cli_main()
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


for request in sys.stdin:
    command, *arguments = json.loads(request)
    child_pid = os.fork()
    if child_pid == 0:
        os._exit(run_command(command, arguments))
    _, wait_status = os.waitpid(child_pid, 0)
    print(os.waitstatus_to_exitcode(wait_status), flush=True)
