"""What a call is: cells, configuration, inputs and outputs, validation, and the reference."""
