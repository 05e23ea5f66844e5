"""`freeze`, and the inference-only modules that it creates."""
