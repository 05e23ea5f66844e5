"""The boundary of the native ops: their encoding, schemas, fake kernels and FLOP counts."""
