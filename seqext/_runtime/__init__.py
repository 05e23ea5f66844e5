"""The native libraries, the toolchain, and torch's private names."""
