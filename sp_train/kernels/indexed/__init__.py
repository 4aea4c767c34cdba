"""Attention in which each query names its own keys, and the indexer's scores by which it chooses them.

contract.py    what such a kernel does
tiled.py       two kernels of PyTorch operators, for any device: one gathers the keys, and one masks the others
fused.py       the Triton kernels in programs.py, as operators
select.py      the check and the timing at first use, and the choice for each call
scoring.py     each query's best keys by the indexer's scores
"""
