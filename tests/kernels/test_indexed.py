"""The kernels of indexed attention and of the indexer's scores, against dense fp64 attention."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from sp_train.kernels import Scores
from sp_train.kernels.indexed import fused, scoring, select
from sp_train.kernels.indexed.contract import Selection, rectangles
from sp_train.layout.mask import Mask
from sp_train.layout.ranges import Ranges
from sp_train.models.indexed import function
from sp_train.strategies.latent import Expansion

KEYS = 90


def draw_selection(queries, budget, tile_values=600):
    """Each query has a span of its own. The second has no keys, and the third has none in the first block."""
    generator = torch.Generator().manual_seed(0)
    lo, hi = torch.arange(queries), KEYS - 2 * torch.arange(queries).flip(0)
    indices = torch.rand(queries, KEYS, generator=generator).argsort(1)[:, :budget]
    indices[(indices < lo[:, None]) | (indices >= hi[:, None])] = -1
    indices[1], indices[2, :-3] = -1, -1
    return Selection(indices.int(), Ranges(lo, hi), tile_values)


def dense_attention(q, k, v, indices, scores, sinks):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q, k) * scores.scale
    logits = scores.softcap * (logits / scores.softcap).tanh() if scores.softcap else logits
    seen = (indices[:, :, None] == torch.arange(len(k))).any(1)
    sink = torch.full((q.shape[1],), -1e4).to(q) if sinks is None else sinks
    logits = torch.cat([logits.masked_fill(~seen, -torch.inf), sink[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", logits.softmax(2)[..., :-1], v)


def compare(kernel, dtype, latent, scores, with_sinks, heads=6, queries=7, budget=21, device="cpu"):
    """The output and every gradient, at widths that are no powers of two."""
    torch.manual_seed(0)
    dim, value_dim, selection = 12, 20, draw_selection(queries, budget)
    shapes = {"q": (queries, heads, dim), "kv": (KEYS, 1, 37) if latent else (KEYS, 2, dim + value_dim)}
    shapes |= {"matrix": (37, heads, dim + value_dim)} if latent else {}
    shapes |= {"sinks": (heads,)} if with_sinks else {}
    ours = {name: (torch.randn(shape) / (4 if name == "matrix" else 1)).to(dtype) for name, shape in shapes.items()}
    exact = {name: x.double().clone().requires_grad_() for name, x in ours.items()}
    ours = {name: x.to(device).requires_grad_() for name, x in ours.items()}

    options = {"sinks": ours.get("sinks"), "expansion": Expansion(ours["matrix"], dim) if latent else None}
    with mock.patch.object(function, "select_indexed", return_value=kernel):
        moved = replace(selection, indices=selection.indices.to(device))
        got = function.indexed_attention(ours["q"], ours["kv"], moved, scores, **options)
    kv = torch.einsum("kl,lhd->khd", exact["kv"][:, 0], exact["matrix"]) if latent else exact["kv"]
    wanted = dense_attention(exact["q"], *kv.split([dim, value_dim], 2), selection.indices, scores, exact.get("sinks"))
    dout = torch.randn(got.shape).to(dtype)
    got.backward(dout.to(device))
    wanted.backward(dout.double())
    pairs = {"out": (got, wanted)} | {name: (ours[name].grad, exact[name].grad) for name in ours}
    for name, (mine, theirs) in pairs.items():
        error = float((mine.detach().cpu() - theirs.detach()).norm() / theirs.detach().norm())
        assert error <= 10 * torch.finfo(dtype).eps, f"{name} of {kernel.name} in {dtype} is off by {error:.2g}"


@pytest.mark.parametrize("kernel", [select.GATHER, select.MASKED_DENSE], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("latent", [False, True])
def test_pytorchs_kernels(kernel, latent):
    compare(kernel, torch.float64, latent, Scores(0.3), with_sinks=False)
    compare(kernel, torch.float32, latent, Scores(0.3, softcap=2.0, deterministic=True), with_sinks=True)
    compare(kernel, torch.bfloat16, latent, Scores(0.3), with_sinks=False)


@pytest.mark.parametrize("kernel", [select.GATHER, select.MASKED_DENSE], ids=lambda kernel: kernel.name)
def test_backward_replays_the_dropout(kernel):
    q, kv, matrix = (torch.randn(size).double().requires_grad_() for size in ((4, 2, 2), (KEYS, 1, 3), (3, 2, 4)))

    def attend(q, kv, matrix, dropout=0.4):
        torch.manual_seed(0)
        selection, scores = draw_selection(4, 5, tile_values=12), Scores(1.0, dropout=dropout)
        return function.indexed_attention(q, kv, selection, scores, expansion=Expansion(matrix, 2))

    with mock.patch.object(function, "select_indexed", return_value=kernel):
        assert torch.autograd.gradcheck(attend, (q, kv, matrix), fast_mode=True)
        assert not torch.allclose(attend(q, kv, matrix), attend(q, kv, matrix, 0.0))


def top_k(scores, count):
    top, columns = scores.topk(count)
    return columns.masked_fill(top == -torch.inf, -1)


def compare_best_keys(dtype, tile_values):
    torch.manual_seed(0)
    q, k, weights = torch.randn(70, 16, 12).to(dtype), torch.randn(300, 12).to(dtype), torch.randn(70, 16)
    ends = torch.arange(70)
    mask = Mask((Ranges(ends * 0 + 260, (ends + 230).clamp(min=260)), Ranges(ends * 0 + 2, ends.clamp(min=2))))
    keys = torch.arange(300)
    seen = sum((keys >= term.lo[:, None]) & (keys < term.hi[:, None]) for term in mask.terms).bool()
    scores = torch.einsum("qh,qhk->qk", weights.double(), (q.double() @ k.double().T).relu())
    got = scoring.best_keys(q, k, weights, scoring.Candidates(mask), 9, top_k, tile_values)
    assert torch.equal(got.long(), top_k(scores.masked_fill(~seen, -torch.inf), 9))


@pytest.mark.parametrize("tile_values", [1, 16 * 700, 2**20])
def test_the_best_keys_on_two_ranges(tile_values):
    compare_best_keys(torch.float32, tile_values)


def test_rectangles_cover_the_spans_within_the_area():
    ends = torch.arange(1, 201)
    spans = Ranges(ends // 70 * 70, ends)
    tiles = list(rectangles(spans, 500))
    assert [rows.start for rows, _ in tiles] == [0, *(rows.stop for rows, _ in tiles[:-1])] and tiles[-1][0].stop == 200
    for rows, keys in tiles:
        assert (keys.start, keys.stop) == (spans.lo[rows].min(), spans.hi[rows].max())
        assert (rows.stop - rows.start) * (keys.stop - keys.start) <= 500


def chosen_for(keys, scores=Scores(1.0), name="auto"):  # noqa: B008
    spans = Ranges(torch.zeros(4096, dtype=torch.int64), torch.full((4096,), keys))
    selection = Selection(torch.empty(4096, 64, dtype=torch.int32), spans, 2**16)
    return select.select_indexed(torch.empty(0, 4, 8), torch.empty(0, 2, 16), selection, scores, name).name


def test_the_choice_follows_the_timings_and_the_length():
    with mock.patch.object(select, "_seconds_for_a_pair", return_value={"gather": 10.0, "masked_dense": 1.0}):
        assert [chosen_for(600), chosen_for(700)] == ["masked_dense", "gather"]
        assert chosen_for(600, Scores(1.0, deterministic=True)) == chosen_for(600, name="reference") == "gather"
    assert chosen_for(2**24) == "gather"  # by this machine's own timings


def test_a_kernel_that_is_wrong_on_the_device_is_left_out(caplog):
    class Wrong(select.Gathering):
        def backward(self, *arguments):
            return 1.01 * super().backward(*arguments)

    kind = select.IndexedKind(torch.device("cpu"), torch.float32, heads=4, kv_heads=2, dim=8, width=16)
    assert select.passes(select.check_attention, select.GATHER, kind)
    assert not select.passes(select.check_attention, Wrong(), kind) and "dq is off by 0.01" in caplog.text


def in_the_interpreter():
    compare(select.TRITON, torch.float32, False, Scores(0.3, softcap=2.0), with_sinks=True, queries=4, budget=70)
    compare(select.TRITON, torch.float16, False, Scores(0.3), with_sinks=False, queries=4)
    compare(select.TRITON, torch.float32, True, Scores(0.3), with_sinks=False, heads=70, queries=4, budget=70)
    compare(select.TRITON, torch.float16, True, Scores(0.3, softcap=2.0), with_sinks=True, queries=4)
    compare(select.TRITON_BY_SLABS, torch.float32, False, Scores(0.3), with_sinks=False, queries=4, budget=70)
    kind = select.IndexedKind(torch.device("cpu"), torch.float16, heads=4, kv_heads=2, dim=8, width=16)
    assert select.passes(select.check_attention, select.TRITON_BY_SLABS, kind)
    with mock.patch.object(scoring, "cannot_launch", return_value=None):
        with mock.patch.object(scoring, "plain_scores", wraps=scoring.plain_scores) as plain:
            compare_best_keys(torch.float16, 2**14)
        assert plain.call_count == 1  # for the check at first use, which the kernel has passed


@pytest.mark.slow
def test_triton_in_its_interpreter():
    """Triton reads the switch when it is imported, so this takes a process of its own."""
    pytest.importorskip("triton")
    code = f"import {__name__} as tests; tests.in_the_interpreter()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_triton_on_a_gpu(dtype):
    device = torch.device("cuda", 0)
    compare(select.TRITON, dtype, True, Scores(0.3, softcap=2.0), with_sinks=True, heads=70, budget=70, device=device)
    compare(select.TRITON_BY_SLABS, dtype, False, Scores(0.3), with_sinks=False, budget=70, device=device)
    qwen4 = select.IndexedKind(device, dtype, heads=16, kv_heads=2, dim=256, width=512)
    select.check_attention(select.TRITON, qwen4)
    scoring.check_scores(select.TRITON, qwen4)


SHARED_MEMORY = {80: 163 * 2**10, 90: 227 * 2**10}  # that one program may have, on an A100 and on an H100
WIDE = {
    "lse": "*fp32",
    "dkv": "*fp32",
    "weights": "*fp32",
    "indices": "*i32",
    "edges": "*i32",
    "dq": "*fp32",
    "bounds": "*i32",
    "scale": "fp32",
}


def compile_for(capability, program, options, **types):
    """As a launch would: on bf16, with pointers that are known to be aligned."""
    import triton
    from triton.backends.compiler import GPUTarget

    launch = {name: options.pop(name) for name in ("num_warps", "num_stages")}
    types |= WIDE | dict.fromkeys(program.do_not_specialize, "i32") | dict.fromkeys(options, "constexpr")
    signature = {name: types.get(name, "*bf16") for name in program.arg_names}
    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = triton.compiler.ASTSource(program, signature, options, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=launch)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shape"), [(90, "Qwen4"), (80, "DeepSeek-V3.2")])
@pytest.mark.every_case
def test_triton_compiles_for_ampere_and_hopper(capability, shape, tmp_path, monkeypatch):
    programs = pytest.importorskip("sp_train.kernels.indexed.programs")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    sizes = [(16, 256), (2, 512), (16, 256)] if shape == "Qwen4" else [(128, 592), (1, 592), (64, 128)]
    q, kv, indexer_q = (torch.empty(0, *size, dtype=torch.bfloat16) for size in sizes)
    for kernel in (
        compile_for(capability, programs.attention_forward, fused.attention_options(q, kv, 0.0)),
        compile_for(capability, programs.attention_backward, fused.attention_options(q, kv, 0.0)),
        compile_for(capability, programs.indexer_scores, fused.scoring_options(indexer_q), out="*fp32"),
    ):
        assert kernel.asm["cubin"] and "mma" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
