"""Changes to torch.nn's own modules: `enable` and `convert`."""
