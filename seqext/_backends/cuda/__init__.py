"""Which CUDA calls the fused backend takes, and with which flags."""
