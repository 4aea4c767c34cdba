"""Variable-length attention on one device, under autograd."""

import torch
from torch.utils.checkpoint import checkpoint

from sp_train.kernels import Scores, varlen_attention
from tests.kernels.cases import draw
from tests.support.dense import dense_results, segments_of

WINDOWS = segments_of([(16, 16), (4, 4), (64, 64)])


def test_it_matches_dense_attention():
    dout, *inputs = draw(WINDOWS, value_dim=8)
    expected = dense_results(dout, *inputs, WINDOWS, Scores(0.3))
    inputs = [x.clone().requires_grad_() for x in inputs]
    out = varlen_attention(*inputs, WINDOWS, Scores(0.3))
    torch.testing.assert_close(
        [out, *torch.autograd.grad(out, inputs, dout)], [expected[name] for name in ("out", "dq", "dk", "dv")]
    )


def test_it_follows_autocast_and_recomputes_the_same_dropout():
    dout, q, k, v = draw(WINDOWS, dtype=torch.float32)
    v, scores = v.clone().requires_grad_(), Scores(0.3, dropout=0.5)
    with torch.autocast("cpu", torch.bfloat16):
        assert varlen_attention(q, k, v, WINDOWS, Scores(0.3)).dtype == torch.bfloat16
    out = checkpoint(varlen_attention, q, k, v, WINDOWS, scores, use_reentrant=False)
    (dv,) = torch.autograd.grad(out, v, dout)
    torch.testing.assert_close((dv * v).sum(), (dout * out).sum(), rtol=1e-4, atol=1e-4)  # out is linear in v
    assert not torch.equal(varlen_attention(q, k, v, WINDOWS, scores), out)
