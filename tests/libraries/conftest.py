"""Tests against the packages of the `libraries` extra, which `.ci/full libraries` installs."""

import os
from unittest import mock

import pytest

from seqext._patch import profiling

os.environ["KERAS_BACKEND"] = "torch"


@pytest.fixture
def get_reported_paths():
    """Returns a function that lists the path of each call of one library, as `--report` would."""
    with mock.patch.object(profiling, "profiler") as profiler:
        calls = profiler.record_call.call_args_list
        yield lambda library: [c.args[1] for c in calls if c.args[0].layer.startswith(library)]
