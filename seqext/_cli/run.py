"""`python -m seqext run`: a program, unchanged, with `enable()` on in it and in its workers.

The program gets a fresh interpreter, so its arguments, imports and tracebacks are Python's own.
startup/sitecustomize.py reaches it and its workers through their environment.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._patch import enable, profiling
from .._runtime.affinity import restore_affinity
from . import report

_REPORT_DIRECTORY_VARIABLE = "SEQEXT_REPORT_DIR"


def add_to(commands: Any) -> None:
    command = commands.add_parser(
        "run",
        help="run a program with torch.nn's recurrent modules on the fused kernels",
        usage="%(prog)s [-h] [--report] (script.py | -m module | command) [ARGS ...]",
        allow_abbrev=False,
    )
    command.add_argument("--report", action="store_true", help="end with a table of what ran")
    command.set_defaults(run=run)


def split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns seqext's arguments, and the program with its own, which argparse would interpret."""
    if arguments[:1] != ["run"]:
        return arguments, []
    for i, argument in enumerate(arguments[1:], 1):
        if argument == "--":
            return arguments[:i], arguments[i + 1 :]
        if argument == "-" or argument.startswith(("-m", "-c")) or not argument.startswith("-"):
            return arguments[:i], arguments[i:]
    return arguments, []


def run(args: argparse.Namespace) -> None:
    if args.program in ([], ["-m"]):
        raise ValueError("run needs a script, a command, or -m and a module")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("run can't work under Python's -E, -I or -S; call seqext.enable() instead")
    command = _build_command(args.program)
    restore_affinity()  # which the program inherits
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if args.report:
        with tempfile.TemporaryDirectory(prefix="seqext-", ignore_cleanup_errors=True) as directory:
            environment[_REPORT_DIRECTORY_VARIABLE] = directory
            code = (_supervise if os.name == "posix" else _wait_for)(command, environment)
            print(report.format_report(directory), file=sys.stderr, flush=True)
    elif os.name == "posix":
        os.execve(command[0], command, environment)
    else:
        code = _wait_for(command, environment)
    if code < 0:  # a signal ended it
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


def start() -> None:
    """In each process of the program, once it has imported torch."""
    if directory := os.environ.get(_REPORT_DIRECTORY_VARIABLE):
        profiling.profiler = report.FileProfiler(directory)
    enable.enable()


def _build_command(program: list[str]) -> list[str]:
    """A name that is neither an option nor a path may be a console script on PATH."""
    name = program[0]
    if not (name.startswith("-") or os.path.exists(name)) and (executable := shutil.which(name)):
        return [executable, *program[1:]]
    return [sys.executable, *_interpreter_options(), *program]


def _interpreter_options() -> list[str]:
    """What came before `-m seqext`, such as the -u that torchrun adds."""
    before = " ".join(head := sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1])
    if not before.endswith(("m seqext", "mseqext")):
        return []
    *options, last = head[:-1] if head[-1] == "seqext" else head
    last = last.removesuffix("seqext").removesuffix("m")  # it may be joined to others, as in -um
    return options if last == "-" else [*options, last]


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """On Windows, where the console sends Ctrl-C to the program too."""
    with subprocess.Popen(command, env=environment, close_fds=False) as program:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return program.wait()


def _supervise(command: list[str], environment: dict[str, str]) -> int:
    """Waits for the program, and forwards the signals that only this process got."""
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
    script = Path(__file__).with_name("watchdog.py")
    arguments = [sys.executable, "-I", "-S", str(script), environment[_REPORT_DIRECTORY_VARIABLE]]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    watchdog: Any = subprocess.Popen(arguments, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def forward_signal(number: int, frame: object) -> None:
        watchdog.stdin.write(b"%d\n" % number)
        if watchdog.stdout.read(2) != b"1\n":
            program.send_signal(number)

    with watchdog, subprocess.Popen(command, env=environment, close_fds=False) as program:
        watchdog.stdin.write(b"%d\n" % program.pid)
        for number in signals:
            signal.signal(number, forward_signal)
        code = program.wait()
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        watchdog.kill()
    return code
