"""Reads a row, in any of the layouts that data sets have, into one form of conversation."""
