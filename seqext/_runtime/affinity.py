"""The CPU affinity from before torch's import, which may bind this thread to one core.

OpenMP does that as it loads, under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY.
"""

import os

_INITIAL_AFFINITY = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def restore_affinity() -> None:
    if _INITIAL_AFFINITY:
        os.sched_setaffinity(0, _INITIAL_AFFINITY)
