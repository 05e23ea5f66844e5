"""Adapters for libraries that wrap their recurrent layers in their own padding and loops."""
