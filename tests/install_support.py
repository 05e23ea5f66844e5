"""Runs commands in a fresh copy of the source."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command, cwd, fails=False, **variables):
    """Returns what it printed: to stderr if it is meant to fail, else to stdout."""
    environment = os.environ | {"PYTHONPATH": ""} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout.strip()


def copy_source(directory):
    built = shutil.ignore_patterns(
        ".*", "build", "dist", "libseqext_*", "_C.*.so", "_C.*.pyd", "*.egg-info", "__pycache__"
    )
    return shutil.copytree(ROOT, directory / "source", ignore=built)
