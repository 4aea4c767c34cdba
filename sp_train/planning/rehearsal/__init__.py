"""Plays the busiest rank of a planned job in one process, at full size and through the real code."""
