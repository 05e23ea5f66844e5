"""The directory that `python -m seqext run` puts on PYTHONPATH. It holds nothing else."""
