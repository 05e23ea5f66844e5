"""The commands of `python -m seqext`, and the workloads that they time and check."""
