"""Layers that mix tokens outside attention: a short convolution, with or without a recurrence behind it."""
