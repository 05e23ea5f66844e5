"""From a step in Python to a compiled cell: trace, lower, emit, compile and load."""
