"""Compares a parallelized model with the unpatched one in one process, in loss and in every gradient."""

import copy
from itertools import cycle, pairwise

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import sp_train

VOCABULARY = 97
STRATEGIES = ("sp_ulysses", "sp_allgather", "sp_ring")
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "initializer_range": 0.1,  # wide enough for attention to be far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def rotating(families):
    """Each family with one strategy, in turn. A strategy knows nothing of the family."""
    return list(zip(families, cycle(STRATEGIES)))


def text_config(model_type="llama", **overrides):
    return AutoConfig.for_model(model_type, **TINY | overrides)


def build(config, attention="eager", auto=AutoModelForCausalLM):
    """The same weights at every call."""
    torch.manual_seed(0)
    return auto.from_config(copy.deepcopy(config), attn_implementation=attention).train()


def text_batch(lengths, side="right", seed=0):
    """Padded rows. No label is predicted from padding."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    labels = ids.masked_fill(~mask | (mask.cumsum(1) == 1), -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def packed(samples, by="position_ids"):
    """One row made of one-row batches. Its labels are not masked at the borders."""
    row = {key: torch.cat([sample[key] for sample in samples], dim=1) for key in ("input_ids", "labels")}
    lengths = [sample["input_ids"].shape[1] for sample in samples]
    borders = torch.tensor([0, *lengths]).cumsum(0)
    row["labels"][0, borders[:-1]] = row["input_ids"][0, borders[:-1]]
    if by == "position_ids":
        return row | {by: torch.cat([torch.arange(end - start) for start, end in pairwise(borders)])[None]}
    return row | {by: borders.int()}


def plain_loss(model, samples):
    """The mean over all labels of several batches, each run alone."""
    count = sum((sample["labels"][:, 1:] != -100).sum() for sample in samples)
    return sum(model(**sample, num_items_in_batch=count).loss for sample in samples)


def gradients(model, averaged=False):
    """By name. `averaged` over the world is what ZeRO, DDP and FSDP make of them."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained.values()])
    if averaged:
        dist.all_reduce(flat)
        flat /= dist.get_world_size()
    parts = flat.split([p.numel() for p in trained.values()])
    return {name: part.view_as(p) for (name, p), part in zip(trained.items(), parts, strict=True)}


def assert_exact(got, wanted, what=""):
    """Each tensor's error is at most 1e-5 of its norm plus 1e-7 of the norm of them all."""
    assert got.keys() == wanted.keys()
    whole = torch.stack([tensor.norm() for tensor in wanted.values()]).norm()
    assert whole > 0
    for name, tensor in wanted.items():
        error = (got[name] - tensor).norm()
        assert error <= 1e-5 * tensor.norm() + 1e-7 * whole, f"{what} {name}: error {error:.3g} of {tensor.norm():.3g}"


def assert_same_step(loss, model, plain_model_loss, plain, what=""):
    """Runs both backwards, and compares."""
    torch.testing.assert_close(loss, plain_model_loss, rtol=1e-5, atol=1e-7, msg=lambda text: f"{what}: {text}")
    loss.backward()
    plain_model_loss.backward()
    assert_exact(gradients(model, averaged=True), gradients(plain), what)
    model.zero_grad()
    plain.zero_grad()


def model_pair(config, attention, prepare=lambda model: model, auto=AutoModelForCausalLM, **settings):
    """A parallelized model over the whole world, and its plain twin."""
    sp_train.enable(**settings)
    model = sp_train.parallelize(prepare(build(config, attention, auto)))
    if model.device.type == "cpu":  # as from_pretrained does. On a GPU it would download them.
        model.set_use_kernels(True)
    return model, prepare(build(config, auto=auto))


def text_cases():
    """Name -> (a batch, the batches that the plain model runs in its place)."""
    documents = [text_batch([length], seed=length) for length in (19, 1, 2, 33, 7)]
    holes = text_batch([21, 17])
    holes["attention_mask"][0, 5:9] = 0
    holes["labels"][0, 5:10] = -100
    tail = text_batch([37])
    tail["labels"][:, :-2] = -100
    row = packed(documents)
    padded_row = {key: torch.nn.functional.pad(row[key], (3, 2), value=-100 * (key == "labels")) for key in row}
    padded_row["attention_mask"] = torch.nn.functional.pad(torch.ones_like(row["labels"]), (3, 2))
    padded_row["labels"][0, 3] = -100
    alone = {
        "one row": {key: value for key, value in text_batch([41]).items() if key != "attention_mask"},
        "right padding": text_batch([29, 3, 14]),
        "left padding": text_batch([5, 26, 13], side="left"),
        "holes": holes,
        "labels at the end": tail,
        "two tokens": text_batch([2]),
    }
    together = {
        "packed": row,
        "packed, with a mask of ones": row | {"attention_mask": torch.ones_like(row["labels"])},
        "packed by cu_seq_lens_q": packed(documents, by="cu_seq_lens_q"),
        "packed and padded": padded_row,
    }
    return {name: (batch, [batch]) for name, batch in alone.items()} | {n: (b, documents) for n, b in together.items()}


def check_cases(model, plain, cases, what=""):
    for name, (batch, samples) in cases.items():
        assert_same_step(model(**batch).loss, model, plain_loss(plain, samples), plain, f"{what} {name}")
