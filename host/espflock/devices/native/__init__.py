"""The native tier: machine code for the kernels, generated on the PC. See docs/native.md."""
