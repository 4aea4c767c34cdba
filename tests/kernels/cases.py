"""Kernel calls, and their comparison with dense attention. Needs only torch."""

import torch

from sp_train.kernels import Scores
from tests.support.dense import dense_results, segments_of

RAGGED = [(1, 1), (1, 9), (130, 130), (77, 700), (300, 301)]
MASKS = {
    "causal square": segments_of([(515, 515)], None, 0),
    "causal rectangle": segments_of([(200, 900)], None, 0),
    "causal documents": segments_of(RAGGED, None, 0),
    "full": segments_of([*RAGGED, (40, 3)]),
    "sliding": segments_of(RAGGED, 100, 0),
    "only itself": segments_of(RAGGED, 0, 0),
    "two-sided": segments_of(RAGGED, 33, 17),
    "looks ahead": segments_of(RAGGED, None, 5),
    "window wider than the keys": segments_of(RAGGED, 2**40, 0),
    "decoding": segments_of([(1, 50), (1, 7), (1, 300)], None, 0),
    "more queries than keys, left bound": segments_of([(300, 20), (9, 4)], 5, None),
    "more queries than keys, right bound": segments_of([(300, 20), (9, 4)], None, 285),
}


def draw(segments, heads=4, kv_heads=2, dim=16, value_dim=None, dtype=torch.float64, device="cpu"):
    """`dout`, q, k and v. All are strided views, as they are after a fused all-to-all."""
    generator, value_dim = torch.Generator().manual_seed(0), value_dim or dim

    def pair(tokens, heads, widths):
        return torch.randn(tokens, heads, sum(widths), generator=generator).to(device, dtype).split(widths, dim=-1)

    return *pair(segments.cu_q[-1], heads, [value_dim, dim]), *pair(segments.cu_k[-1], kv_heads, [dim, value_dim])


def kernel_results(kernel, dout, q, k, v, segments, scores):
    out, lse = kernel.forward(q, k, v, segments, scores)
    assert lse.dtype == torch.promote_types(q.dtype, torch.float32)
    grads = kernel.backward(dout, q, k, v, out.to(q.dtype), lse.nan_to_num(neginf=0.0), segments, scores)
    return dict(zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *grads), strict=True))


def assert_matches(actual, inputs, segments, scores, kept=1.0):
    """Exact in fp64. In lower precision, at most twice as far off as plain attention in that precision."""
    dtype = inputs[0].dtype
    expected = dense_results(*inputs, segments, scores, kept)
    if dtype == torch.float64:
        torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
        return
    plain = dense_results(*inputs, segments, scores, kept.to(dtype) if torch.is_tensor(kept) else kept, dtype)
    for name, want in expected.items():
        assert actual[name].shape == want.shape, name
        error, plain_error = ((x[name].double() - want).norm().item() for x in (actual, plain))
        # Where the true gradient is zero, the plain one is exactly so, and a fused one is rounding noise.
        noise = 100 * torch.finfo(torch.float32).eps * want.numel() ** 0.5 if plain_error == 0 else 0
        assert error <= 2 * plain_error + noise, f"{name} is off by {error:.3g}, plain attention by {plain_error:.3g}"


def assert_right(kernel, segments, scores=None, **shape):
    inputs = draw(segments, **shape)
    scores = scores or Scores(scale=0.9 * inputs[1].shape[2] ** -0.5)
    assert_matches(kernel_results(kernel, *inputs, segments, scores), inputs, segments, scores)


def assert_blocks_add_up(kernel, **shape):
    """As in a ring: each block of keys gets the merged `out` and `lse` in backward."""
    whole, scores = segments_of([(150, 400)], None, 0), Scores(scale=0.2)
    dout, q, k, v = inputs = draw(whole, **shape)
    blocks = [(slice(0, 250), segments_of([(150, 250)])), (slice(250, 400), segments_of([(150, 150)], None, 0))]
    first, second = (kernel.forward(q, k[keys], v[keys], mask, scores) for keys, mask in blocks)
    out, lse = kernel.merge(*first, *second)
    grads = [kernel.backward(dout, q, k[keys], v[keys], out.to(q.dtype), lse, mask, scores) for keys, mask in blocks]
    dq, dk, dv = zip(*grads, strict=True)
    actual = {"out": out, "lse": lse, "dq": dq[0].to(lse.dtype) + dq[1], "dk": torch.cat(dk), "dv": torch.cat(dv)}
    assert_matches(actual, inputs, whole, scores)


def assert_decodes(kernel, **shape):
    segments, scores = segments_of([(1, 50), (1, 7), (1, 3000)], None, 0), Scores(0.2, decoding=True)
    inputs = draw(segments, **shape)
    expected = dense_results(*inputs, segments, scores)
    for name, got in zip(("out", "lse"), kernel.forward(*inputs[1:], segments, scores), strict=True):
        assert (got - expected[name]).norm() <= torch.finfo(inputs[0].dtype).eps * expected[name].norm(), name


def assert_dropout_right(kernel, **shape):
    """With an identity for v, the output is the dropped probabilities. So the mask can be read, and given to dense."""
    segments, rate = segments_of([(30, 30), (20, 34)], None, 0), 0.25
    inputs = draw(segments, dim=64, **shape)
    q, k = inputs[1:3]
    identity = torch.eye(64, dtype=q.dtype, device=q.device)[:, None].repeat(1, k.shape[1], 1)

    def kept(seed, dropout=rate):
        return kernel.forward(q, k, identity, segments, Scores(0.1, dropout=dropout, seed=seed))[0].transpose(0, 1) > 0

    def generators():
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if q.is_cuda else [])]

    before, seed, seen = generators(), 2**62 + 5, kept(0, dropout=0.0)
    mask = kept(seed)
    assert abs(mask[seen].float().mean() - (1 - rate)) < 0.03
    assert not torch.equal(mask[0], mask[1]), "heads share a mask"
    assert all(not torch.equal(mask, kept(other)) for other in (seed + 1, seed + 2**40))
    scores = Scores(0.1, dropout=rate, seed=seed)
    actual = kernel_results(kernel, *inputs, segments, scores)
    assert_matches(actual, inputs, segments, scores, kept=mask.double() / (1 - rate))
    assert all(map(torch.equal, before, generators()))
