"""Virtual boards: the real MicroPython interpreter behind a pty, with a chip's limits and faults."""
