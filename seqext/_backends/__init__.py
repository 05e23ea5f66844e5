"""The ways to run a call. Each module has `get_unsupported_reason` and `run`."""
