"""A script that runs beside the program under `run --report`, with its parent's signals blocked.

Its standard input is a pipe from the launcher. The first line is the program's process id. Each
later line is the number of a signal that the launcher got, and the reply says whether this process
got it too: it was then sent to the whole process group, as Ctrl-C is, and the program has it
already. If the pipe closes, the launcher was killed, and the program must not outlive it.
"""

import contextlib
import os
import shutil
import signal
import sys


def main(report_directory: str) -> None:
    program_id = sys.stdin.readline()
    for line in sys.stdin:
        is_pending = int(line) in signal.sigpending()
        if is_pending:
            signal.sigwait([int(line)])
        print(int(is_pending), flush=True)
    with contextlib.suppress(ProcessLookupError, ValueError):
        os.kill(int(program_id), signal.SIGKILL)
    shutil.rmtree(report_directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
