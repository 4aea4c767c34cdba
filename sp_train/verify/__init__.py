"""Compares a shrunken copy of a model, sharded, with the same copy unsharded."""
