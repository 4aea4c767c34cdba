"""A planned model equals the plain one on PyTorch's own attention, in its output and its averaged gradients."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import sp_train
from recipes import diffusion_transformer as recipe
from sp_train import BatchMismatchError, Gather, SequenceParallelError, Split, UnsupportedModelError, apply_plan
from tests.support.traffic import count_traffic

WIDTH = 12


def plain_attention(q, k, v, causal=False, joint=None, attention_mask=None, **_):
    if joint:
        q, k, v = (torch.cat(pair, dim=1) for pair in zip(joint, (q, k, v), strict=True))
    mask = None if attention_mask is None else attention_mask[:, None, None]
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out = nn.functional.scaled_dot_product_attention(*heads_first, mask, is_causal=causal).transpose(1, 2)
    return out if mask is None else out * attention_mask[..., None, None]


class Block(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.q, self.kv, self.options = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH), options

    def mix(self, x, context=None, keep=None):
        k, v = self.kv(x if context is None else context).unflatten(2, (2, 3, -1)).unbind(2)
        q = self.q(x).unflatten(2, (3, -1))
        return x + sp_train.attention(q, k, v, attention_mask=keep, **self.options).flatten(2).tanh()

    def forward(self, x, context=None, keep=None):
        return self.mix(x, context, keep)


def call(function, *args):
    return function(*args)


class Model(nn.Module):
    """Attention before, inside and after the region of `x`, and a region of `text` nested in that."""

    def __init__(self, run=call, whole_body=False):
        super().__init__()
        self.before, self.first, self.last, self.after = (Block(causal=True) for _ in range(4))
        self.middle, self.conditioned, self.cross_whole = Block(strategy="ring"), Conditioned(), Block(kv_sharded=False)
        self.run, self.whole_body = run, whole_body

    def body(self, x, text, keep, run=call):
        x = run(self.first, run(self.before, x))
        x = run(self.middle, x, None, keep)
        x, text = run(self.conditioned, x, text)
        x = run(self.cross_whole.mix, x, text)  # a method and not a module
        return run(self.after, run(self.last, x))

    def forward(self, x, text, keep):
        x = self.before.mix(x * self.before.q.bias)
        return self.run(self.body, x, text, keep) if self.whole_body else self.body(x, text, keep, self.run)


class Conditioned(nn.Module):
    """Cross-attention to a text that it first encodes."""

    def __init__(self):
        super().__init__()
        self.encoder, self.cross = Block(causal=True), Block()

    def forward(self, x, text):
        text = self.encoder(text)
        return self.cross(x, text), text


PLAN = {
    "first": Split("x", at="x"),
    "middle": [Split("x", at="x"), Split("x", at="keep")],
    "conditioned": [Split("text", at="text"), Gather("text", at=1)],
    "last": Gather("x"),
}


def inputs(tokens, words):
    generator = torch.Generator().manual_seed(tokens)
    x, text = (torch.randn(2, n, WIDTH, generator=generator, dtype=torch.float64) for n in (tokens, words))
    keep = torch.arange(tokens) <= torch.tensor([[tokens], [tokens // 2]])
    return x, text.requires_grad_(), keep


def compare(planned, plain, batches):
    """All forwards come before the one backward."""
    with patch.object(sp_train, "attention", plain_attention):
        expected = [plain(*batch) for batch in batches]
        sum(out.square().sum() for out in expected).backward()
    outs = [planned(*batch) for batch in batches]
    sum(out.square().sum() for out in outs).backward()
    torch.testing.assert_close(outs, expected, rtol=1e-10, atol=1e-10)
    ours, theirs = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (planned, plain))
    dist.all_reduce(ours)
    torch.testing.assert_close(ours / dist.get_world_size(), theirs, rtol=1e-9, atol=1e-9)


def twice(function, *args, use_reentrant):
    return checkpoint(partial(checkpoint, function, use_reentrant=use_reentrant), *args, use_reentrant=use_reentrant)


RUNS = {
    "plain": call,
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "nested checkpoint": partial(twice, use_reentrant=False),
    "nested reentrant": partial(twice, use_reentrant=True),
}


def check_model(run, whole_body):
    sp_train.enable()
    plain = Model(RUNS[run], whole_body).double()
    planned = copy.deepcopy(apply_plan(copy.deepcopy(plain), PLAN))
    assert planned.state_dict().keys() == plain.state_dict().keys()
    # On 3 ranks 13, 14 and 15 tokens all give shards of 5, and 1 token leaves two ranks with padding alone.
    compare(planned, plain, [inputs(13, 14), inputs(14, 14), inputs(1, 2)])


@pytest.mark.parametrize("whole_body", [False, True])
@pytest.mark.parametrize("run", RUNS)
def test_regions_nest_and_survive_recomputation(ranks, run, whole_body):
    ranks(3, check_model, run, whole_body)


def check_plans_in_plans():
    sp_train.enable()
    plain = nn.Sequential(Block(causal=True), nn.Sequential(Block(causal=True), Block()), Block(causal=True)).double()
    for outer in {"0": Split("x"), "2": Gather("x")}, {"2": [Split("x", at="x"), Gather("x")]}:
        planned, reference = copy.deepcopy(plain), copy.deepcopy(plain)
        apply_plan(planned[1], {"*": Split("x", at="x"), "": Gather("x")})
        compare(apply_plan(planned, outer), reference, [inputs(7, 1)[:1]])


def test_a_planned_model_may_hold_another(ranks):
    ranks(2, check_plans_in_plans)


def check_traffic():
    sp_train.enable()
    blocks = nn.Sequential(*(Block(strategy="ulysses") for _ in range(5))).double()
    model = apply_plan(blocks, {"1": Split("x", at="x"), "3": Gather("x")})
    x, seen = inputs(7, 1)[0], []
    model[2].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    with count_traffic() as traffic:
        model(x)
    assert seen == [4]
    assert (len(traffic.metadata), len(traffic.data)) == (1, 3 * 2 + 1)  # the inputs' check; three layers, one gather
    with count_traffic() as traffic:
        model[0].mix(x)  # outside a planned model's call, attention is sharded again
    assert (len(traffic.metadata), len(traffic.data)) == (1, 2)


def test_only_regions_communicate_and_never_for_lengths(ranks):
    ranks(2, check_traffic)


def check_errors():
    sp_train.enable()
    for plan, message in [
        ({"frist": Split("x")}, "no such module. Did you mean 'first'"),
        ({"first": Split("x", at="contxt")}, "Did you mean 'context'"),
        ({"first": "x"}, "must be Splits and Gathers"),
        ({"first": Split("x"), "last": Gather("y")}, "gathers 'y', but has no Split"),
        ({"first": Split("x", dim=5)}, "dim must be a dimension of the output of first"),
        ({"first": Split("x", at=3)}, "index into its 0 outputs"),
        ({"first": Gather("x"), "last": Split("x")}, "where that sequence is not split"),
        ({**PLAN, "conditioned": Split("x", at="text")}, "text of conditioned has 4 tokens"),
        ({**PLAN, "conditioned": []}, "q has 4 tokens, but the plan has split 'x'"),
    ]:
        with pytest.raises(SequenceParallelError, match=message):
            apply_plan(Model().double(), plan)(*inputs(13, 4))
    model = apply_plan(Model().double(), PLAN)
    with pytest.raises(BatchMismatchError, match="differ in text"):
        model(*inputs(13, 4 + dist.get_rank()))
    with pytest.raises(SequenceParallelError, match="outside its planned model"):
        model.first(inputs(13, 4)[0])
    with pytest.raises(SequenceParallelError, match="has a plan already"):
        apply_plan(model, PLAN)
    assert model(*inputs(13, 4)).shape == (2, 13, WIDTH)


def test_a_wrong_plan_says_what_is_wrong(ranks):
    ranks(2, check_errors)


class OtherAttention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.stock = kind, nn.MultiheadAttention(WIDTH, 3, batch_first=True)

    def forward(self, x):
        if self.kind == "multi_head_attention_forward":
            return self.stock(x, x, x)[0]
        if self.kind == "scaled_dot_product_attention":
            return nn.functional.scaled_dot_product_attention(x, key=x, value=x)
        return (x @ x.mT).softmax(-1) @ x if self.kind == "softmax" else x @ (x.mT @ x)


def check_other_attention():
    sp_train.enable()
    x, plan = inputs(7, 1)[0], {"0": Split("x", at="x"), "1": Gather("x")}
    for kind in "scaled_dot_product_attention", "multi_head_attention_forward", "softmax":
        model = apply_plan(nn.Sequential(Block(), OtherAttention(kind)).double(), plan)
        for _ in range(2):
            with pytest.raises(UnsupportedModelError, match=f"calls {kind} inside the region of 'x'"):
                model(x)
        outside = nn.Sequential(Block(), Block(), OtherAttention(kind)).double()
        planned = apply_plan(copy.deepcopy(outside), plan)
        with patch.object(sp_train, "attention", plain_attention):
            expected = outside(x)
        torch.testing.assert_close(planned(x), expected)
    linear = nn.Sequential(OtherAttention("linear"), OtherAttention("linear"), Block()).double()
    with pytest.raises(UnsupportedModelError, match=r"Sequential never calls sp_train\.attention inside a region"):
        apply_plan(linear, plan)(x)


def test_other_attention_is_refused_inside_a_region_and_exact_outside(ranks):
    ranks(2, check_other_attention)


def check_compiled():
    sp_train.enable()
    plain = nn.Sequential(*(Block(causal=True) for _ in range(3))).double()
    planned = apply_plan(copy.deepcopy(plain), {"0": Split("x"), "1": Gather("x")})
    compare(torch.compile(planned, backend="eager"), plain, [inputs(7, 1)[:1]])


@pytest.mark.slow
def test_a_planned_model_compiles(ranks):
    ranks(2, check_compiled)


def check_recipe():
    trained = recipe.main(["--side", "5", "--steps", "3"])
    torch.manual_seed(0)
    plain = recipe.DiffusionTransformer()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    with patch.object(sp_train, "attention", plain_attention):
        for step in range(3):
            optimizer.zero_grad()
            recipe.flow_matching_loss(plain, step, 5, "cpu").backward()
            optimizer.step()
    pairs = [pair for pair in zip(trained.parameters(), plain.parameters(), strict=True) if pair[1].requires_grad]
    whole = torch.cat([theirs.grad.flatten() for _, theirs in pairs]).norm()
    for ours, theirs in pairs:
        assert (ours.grad - theirs.grad).norm() <= 1e-5 * theirs.grad.norm() + 1e-7 * whole
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_the_diffusion_recipe_trains_as_one_process_does(ranks, world):
    ranks(world, check_recipe)
