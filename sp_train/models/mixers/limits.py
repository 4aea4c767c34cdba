"""How much one call of a fast kernel may take.

mamba-ssm and causal-conv1d compute offsets in 32 bits. Past those, their results are finite and wrong. They also put
chunks of tokens on an axis of the launch grid, which CUDA limits. Longer inputs are split, whichever kernel runs.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

LARGEST_OFFSET = 2**31 - 1
LONGEST_GRID_AXIS = 2**16 - 1
CONVOLUTION_CHUNK = 64  # tokens of one thread block of causal-conv1d


def most_chunks(inputs: Sequence[Tensor], keys: Tensor, values: Tensor, chunk_size: int) -> int:
    """For one call of a recurrence on such `[tokens, heads, dim]`. It leaves as much again for padding."""
    (_, groups, key_dim), (_, heads, value_dim) = keys.shape, values.shape
    tokens = chunk_size * max(x.stride(0) for x in inputs)
    states, scores = heads * key_dim * value_dim, groups * chunk_size**2  # what the kernel stores for each chunk
    return max(min(LARGEST_OFFSET // max(tokens, states, scores), LONGEST_GRID_AXIS // groups) // 2, 1)


def convolve_in_pieces(kernel: Callable[[Tensor], Tensor], rows: Tensor, reach: int) -> Tensor:
    """`kernel(rows)`, for a causal convolution of `[tokens, channels]` that looks `reach` rows back."""
    longest = min(LARGEST_OFFSET // rows.shape[1], LONGEST_GRID_AXIS * CONVOLUTION_CHUNK)
    if len(rows) <= longest:
        return kernel(rows)
    step = longest - reach
    later = (kernel(rows[start - reach : start + step])[reach:] for start in range(longest, len(rows), step))
    return torch.cat([kernel(rows[:longest]), *later])
