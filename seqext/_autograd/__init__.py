"""The fused kernels' derivatives: the autograd node, double backward and torch.func."""
