"""Seeded draws of the operator's arguments, and the dense fp64 attention that each must equal."""

import random
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import torch.distributed as dist

import sp_train
from tests.support.dense import dense_attention

STRATEGIES = ("ulysses", "allgather", "ring", "auto")
# Every kernel serves the first set. The second needs a kernel with soft-capping and a bias.
MASKS = frozenset({"causal", "window", "packed", "padding", "hidden_keys", "cross", "whole_keys", "joint", "sinks"})
EVERYTHING = MASKS | {"softcap", "alibi", "mask4d", "value_dim"}
HEADS = [(1, 1), (2, 1), (3, 3), (4, 2), (6, 2), (8, 8), (9, 3), (14, 2), (28, 4)]


@dataclass
class Case:
    """One call on `len(q_lengths)` ranks. Tensors and masks are whole, and include the joint tokens."""

    q_lengths: list[int]
    k_lengths: list[int]  # one entry for whole keys
    batch: int = 1
    heads: tuple[int, int] = (4, 2)
    dims: tuple[int, int] = (16, 16)
    joint: tuple[int, int] | None = None
    keep: torch.Tensor | None = None  # a 2D mask
    mask: torch.Tensor | None = None  # a 4D mask
    local_rows: bool = False
    sinks: bool = False
    options: dict = field(default_factory=dict)
    seed: int = 0

    @property
    def totals(self):
        return [sum(n) + j for n, j in zip((self.q_lengths, self.k_lengths), self.joint or (0, 0), strict=True)]

    def columns(self, side, rank):
        """The tokens of a whole row that a rank holds, as `(its shard, the joint tokens, both in order)`."""
        lengths, joint = (self.q_lengths, self.k_lengths)[side], (self.joint or (0, 0))[side]
        front = self.options.get("joint_position", "front") == "front"
        shard = (torch.arange(sum(lengths)) + joint * front).split(lengths)[rank % len(lengths)]
        shared = torch.arange(joint) + sum(lengths) * (not front)
        return shard, shared, torch.cat([shared, shard] if front else [shard, shared])

    def tensors(self, dtype):
        """Whole q, k, v and sinks, and each rank's gradient for its output. `dtype` holds all of them exactly."""
        generator = torch.Generator().manual_seed(self.seed)
        (queries, keys), (heads, kv_heads), (dim, value_dim) = self.totals, self.heads, self.dims
        shapes = [(self.batch, queries, heads, dim), *((self.batch, keys, kv_heads, d) for d in self.dims), (heads,)]
        shapes += [(self.batch, len(self.columns(0, r)[2]), heads, value_dim) for r in range(len(self.q_lengths))]
        drawn = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
        return drawn[:4], drawn[4:]

    def call(self, rank, q, k, v, sinks, **options):
        """This rank's call of the operator."""
        (q_shard, q_joint, q_all), (k_shard, k_joint, k_all) = self.columns(0, rank), self.columns(1, rank)
        if self.joint:
            options["joint"] = q[:, q_joint], k[:, k_joint], v[:, k_joint]
        if self.keep is not None:
            options["attention_mask"] = self.keep[:, k_shard if self.keep[:, k_joint].all() else k_all]
        if self.mask is not None:
            options["attention_mask"] = self.mask[:, :, q_all] if self.local_rows else self.mask
        options = self.options | options | {"sinks": sinks if self.sinks else None}
        return sp_train.attention(q[:, q_shard], k[:, k_shard], v[:, k_shard], **options)

    def dense(self, q, k, v, sinks):
        """The whole output, from an n by n mask that is built here and shares no code with the package."""
        (queries, keys), option = self.totals, self.options.get
        cu_q = torch.as_tensor(option("cu_seqlens", [0, queries]))
        cu_k = torch.as_tensor(option("cu_seqlens_k", option("cu_seqlens", [0, keys])))
        i, j = torch.arange(queries), torch.arange(keys)
        sample, key_sample = torch.bucketize(i, cu_q, right=True), torch.bucketize(j, cu_k, right=True)
        ahead = (j - cu_k[key_sample]) - (i - cu_q[sample])[:, None]
        left, right = (torch.inf if bound is None else bound for bound in option("window", (None, None)))
        seen = (sample[:, None] == key_sample) & (ahead >= -left) & (ahead <= (0 if option("causal") else right))

        bias = torch.zeros(self.batch, self.heads[0], queries, keys, dtype=torch.float64)
        if option("alibi_slopes") is not None:
            bias -= option("alibi_slopes")[..., None, None].double() * ahead.abs()
        if self.mask is not None and self.mask.is_floating_point():
            bias += self.mask.masked_fill(self.mask < -1e30, -torch.inf)
        elif self.mask is not None:
            bias.masked_fill_(~self.mask, -torch.inf)
        if self.keep is not None:
            bias.masked_fill_(~self.keep[:, None, None], -torch.inf)
            if self.q_lengths == self.k_lengths and option("kv_sharded", True) and "cu_seqlens_k" not in self.options:
                padded = torch.zeros(self.batch, queries, dtype=torch.bool)
                for rank in range(len(self.q_lengths)):
                    for of_q, of_k in zip(self.columns(0, rank)[:2], self.columns(1, rank)[:2], strict=True):
                        if len(of_q) == len(of_k):
                            padded[:, of_q] = ~self.keep[:, of_k]
                bias.masked_fill_(padded[:, None, :, None], -torch.inf)

        # A sink is one more key, of zeros. Without sinks it is hidden.
        k, v = (torch.cat([x, x.new_zeros(self.batch, 1, *x.shape[2:])], dim=1) for x in (k, v))
        sink = sinks if self.sinks else sinks - torch.inf
        bias = torch.cat([bias, sink[:, None, None].expand(*bias.shape[:3], 1)], dim=3)
        seen = torch.cat([seen, seen.new_ones(queries, 1)], dim=1)
        scale, cap = option("scale", self.dims[0] ** -0.5), option("softcap")
        return torch.stack([dense_attention(q[b], k[b], v[b], seen, scale, cap, bias[b])[0] for b in range(self.batch)])


NAMES = ("out", "dq", "dk", "dv", "dsinks")


def expected(case, dtype):
    """This rank's output, and the gradients of the sum of all ranks' losses."""
    inputs, douts = case.tensors(dtype)
    inputs = [x.double().requires_grad_() for x in inputs]
    whole = case.dense(*inputs)
    outs = [whole[:, case.columns(0, rank)[2]] for rank in range(len(douts))]
    grads = torch.autograd.grad(outs, inputs, [dout.double() for dout in douts])
    return dict(zip(NAMES, (outs[dist.get_rank() % len(outs)].detach(), *grads), strict=True))


def computed(case, dtype, **options):
    """The same from the operator, with the ranks' gradients added up."""
    inputs, douts = case.tensors(dtype)
    out = case.call(dist.get_rank(), *(x.requires_grad_() for x in inputs), **options)
    assert out.dtype == dtype
    grads = torch.autograd.grad(out, inputs, douts[dist.get_rank()], materialize_grads=True)
    flat = torch.cat([grad.flatten().double() for grad in grads])
    dist.all_reduce(flat)
    sums = [part.view(x.shape) for part, x in zip(flat.split([x.numel() for x in inputs]), inputs, strict=True)]
    return dict(zip(NAMES, (out.detach().double(), *sums), strict=True))


def draw(seed, world, features=EVERYTHING):
    """A case that uses some of `features`."""
    rng, generator = random.Random(f"{seed} of {world}"), torch.Generator().manual_seed(seed)

    def uses(feature, chance=0.3):
        return rng.random() < chance and feature in features

    def lengths(equal):
        return [rng.randint(1, 9)] * world if equal else [rng.choice([0, 1, 2, 5, 8, 13]) for _ in range(world)]

    def borders(total, samples):
        return [0, *sorted(rng.randint(0, total) for _ in range(samples - 1)), total]

    def coin(*shape, chance):
        return torch.rand(shape, generator=generator) < chance

    equal = rng.random() < 0.25
    case = Case(q_lengths := lengths(equal), q_lengths, rng.choice([1, 1, 2, 3]), rng.choice(HEADS), seed=seed)
    options = case.options
    options.update(causal=uses("causal", 0.5), equal_lengths=equal and rng.random() < 0.7)
    if uses("cross", 0.2):
        case.k_lengths = lengths(equal)
    elif uses("whole_keys", 0.2):
        case.k_lengths, options["kv_sharded"] = [rng.randint(0, 20)], False
    if uses("joint"):
        case.joint = rng.choice([(3, 3), (3, 3), (1, 1), (0, 4), (2, 0), (2, 5)])
        options["joint_position"] = rng.choice(["front", "rear"])
    queries, keys = case.totals
    if uses("window"):
        options["window"] = rng.choice([None, 0, 1, 4, 11]), rng.choice([None, 0, 2, 7])
    if uses("packed"):
        options["cu_seqlens"] = torch.tensor(borders(queries, samples := rng.randint(1, 5)), dtype=torch.int32)
        if queries != keys or rng.random() < 0.2:
            options["cu_seqlens_k"] = borders(keys, samples)
    if uses("padding"):
        cuts = torch.tensor([sorted([rng.randint(0, keys // 2), rng.randint(0, keys)]) for _ in range(case.batch)])
        inside = (torch.arange(keys) >= cuts[:, :1]) & (torch.arange(keys) <= cuts[:, 1:])
        case.keep = rng.choice([inside, coin(case.batch, keys, chance=0.7)])
    elif uses("hidden_keys", 0.1):
        case.mask = coin(rng.choice([1, case.batch]), 1, 1, keys, chance=0.6)
    elif uses("mask4d"):
        shape = rng.choice([1, case.batch]), rng.choice([1, case.heads[0]]), rng.choice([1, queries, queries]), keys
        seen = coin(*shape, chance=0.6) & coin(*shape[:3], 1, chance=0.9)
        hidden = rng.choice([-torch.inf, torch.finfo(torch.float32).min])
        case.mask = rng.choice([seen, torch.randn(shape, generator=generator).masked_fill(~seen, hidden)])
        case.local_rows = shape[2] == queries and rng.random() < 0.5
    case.sinks = uses("sinks")
    if uses("softcap", 0.15):
        options["softcap"] = 1.5
    if uses("alibi", 0.15):
        options["alibi_slopes"] = torch.rand(*rng.choice([(), (case.batch,)]), case.heads[0], generator=generator)
    if uses("value_dim"):
        case.dims = 16, rng.choice([8, 24])
    if rng.random() < 0.3:
        options["scale"] = 0.4
    if rng.random() < 0.4:
        options["head_degree"] = rng.choice([degree for degree in range(1, world + 1) if world % degree == 0])
    return case


def even(world, tokens, **options):
    """Self-attention over equal shards."""
    return Case([tokens] * world, [tokens] * world, **options)


def cumulative(lengths):
    return list(accumulate(lengths, initial=0))
