"""Compares `generate` on a parallelized model with the unpatched one in one process: tokens, and every logit."""

from itertools import cycle
from unittest import mock

import torch

from tests.support.parity import model_pair, text_batch

NEW = 7
GREEDY = {"max_new_tokens": NEW, "min_new_tokens": NEW, "return_dict_in_generate": True, "output_logits": True}


def eval_pair(config, attention, **settings):
    return [model.eval() for model in model_pair(config, attention, **settings)]


def prompt(lengths, seed=0):
    batch = text_batch(lengths, side="left", seed=seed)
    del batch["labels"]
    return batch


def prompts():
    holes = prompt([21, 17])
    holes["attention_mask"][0, 5:9] = holes["attention_mask"][1, 18] = 0
    return {"one row": prompt([37]), "left padding": prompt([5, 26, 1, 13]), "holes": holes, "one token": prompt([1])}


def assert_same(got, wanted, what=""):
    assert torch.equal(got.sequences, wanted.sequences), what
    logits = [torch.stack(outputs.logits) for outputs in (got, wanted)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=2e-5, msg=lambda text: f"{what}: {text}")


def check_greedy(model, plain, batch, chunks=(None,), what="", **options):
    """The plain model never takes chunks: the result must not depend on them. Every second cache does not fit."""
    wanted = plain.generate(**batch, **GREEDY | options)
    for chunk, room in zip(chunks, cycle((2**30, 0))):
        with mock.patch("sp_train.models.generation.rows.HOST_BYTES", room):
            got = model.generate(**batch, **GREEDY | options, prefill_chunk_size=chunk)
        assert_same(got, wanted, f"{what}, in chunks of {chunk}")
    return got, wanted


def check_prompts(model, plain, chunks=(None, 6)):
    for name, batch in prompts().items():
        check_greedy(model, plain, batch, chunks, name)
