"""Groups of ranks, their collectives and the adjoints of those."""
