"""Lengths to steps, ranks and rows. Pure NumPy; touches no file."""
