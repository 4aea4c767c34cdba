"""The calls of a million-token job, with one head and at odd offsets, against the reference on a sample of rows."""

import torch

from sp_train.kernels import Scores
from sp_train.kernels.reference import Reference
from sp_train.kernels.select import candidates
from sp_train.layout.segments import Segments

SAMPLE = slice(-61, None)


def check_ragged_calls(tokens, device):
    """A whole document, as Ulysses leaves it, and one step of a ring of four. Returns the names of the kernels."""
    generator, scores = torch.Generator(device).manual_seed(0), Scores(128**-0.5)
    dout, q, k, v = torch.randn(4, tokens + 1, 1, 128, generator=generator, device=device, dtype=torch.bfloat16)[:, 1:]
    kernels = candidates(q, v, scores)
    for kernel in kernels:
        for queries, keys, right in ((tokens, tokens, 0), (tokens // 8, tokens // 4, None)):
            _check(kernel, dout[:queries], q[:queries], k[:keys], v[:keys], right, scores)
    return [kernel.name for kernel in kernels]


def _check(kernel, dout, q, k, v, right, scores):
    def run(kernel, rows, keys, merged=None):
        segments = Segments((0, len(q[rows])), (0, len(k[keys])), None, right)
        out, lse = (x[rows] for x in merged) if merged else kernel.forward(q[rows], k[keys], v[keys], segments, scores)
        lse = torch.cat([lse[:1], lse])[1:]  # off the 16-byte borders
        out = out.to(q.dtype)
        return out, lse, *kernel.backward(dout[rows], q[rows], k[keys], v[keys], out, lse, segments, scores)

    everything, reference = slice(None), Reference(tile=16384)
    found = run(kernel, everything, everything)
    readers = SAMPLE if right == 0 else everything  # of the last keys
    wanted = *run(reference, SAMPLE, everything)[:3], *run(reference, readers, SAMPLE, found[:2])[3:]
    for name, got, want in zip(("out", "lse", "dq", "dk", "dv"), found, wanted, strict=True):
        error = (got[SAMPLE].float() - want).norm() / want.float().norm()
        assert error < 0.03, f"{kernel.name}: {name} is off by {error:.2g} on {len(q):,} queries and {len(k):,} keys"
