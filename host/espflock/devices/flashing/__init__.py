"""Putting MicroPython and the firmware on a board, and putting back what was there."""
