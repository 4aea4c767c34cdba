"""Label smoothing, and a loss that is each document's own whatever shares its batch."""

import pytest
import torch
from transformers.trainer_pt_utils import LabelSmoother

import sp_train
from sp_train.memory.cross_entropy import cross_entropy
from sp_train.models.sharding import sharding_of
from tests.families.configs import family_config
from tests.support.parity import assert_same_step, model_pair, packed, text_batch, text_config
from tests.support.training import collate


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cross_entropy_is_torchs_in_fp32_rounded_once(dtype, smoothing):
    generator = torch.Generator().manual_seed(0)
    logits, targets = (5 * torch.randn(9, 301, generator=generator)).to(dtype).requires_grad_(), torch.arange(9)
    targets[:3] = logits[:3].argmax(1)
    got = cross_entropy(logits, targets, smoothing)
    wanted = torch.nn.functional.cross_entropy(logits.double(), targets, reduction="none", label_smoothing=smoothing)
    torch.testing.assert_close(got, wanted.float())
    torch.testing.assert_close(*(torch.autograd.grad(loss.square().sum(), logits) for loss in (got, wanted)))


def smoothed():
    model, plain = model_pair(text_config(), "sp_auto", tile_tokens=4)
    batch = text_batch([19, 6])
    for keep_logits in (False, True):
        wanted = LabelSmoother(0.2)(plain(**batch), batch["labels"], shift_labels=True)
        got = model(**batch, label_smoothing=0.2, keep_logits=keep_logits)
        assert (got.logits is not None) == keep_logits
        assert_same_step(got.loss, model, wanted, plain)


def test_label_smoothing_is_the_trainers(ranks):
    ranks(2, smoothed)


def config_of(kind):
    if kind == "router":
        return family_config("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5)
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": 16, "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
    return text_config(rope_parameters=rope, max_position_embeddings=64 if kind == "longrope" else 16)


def alone_or_together(kind, lean):
    config = config_of(kind)
    sp_train.register_adapter(config.model_type, sp_train.Adapter(lean=lean))
    model, plain = model_pair(config, "sp_auto")
    sharding_of(model).per_sample = True
    documents = [text_batch([length], seed=length) for length in (23, 5, 19, 12)]
    documents[2]["labels"][:, :15] = -100
    counts = [int((one["labels"][:, 1:] != -100).sum()) for one in documents]
    rows = collate([{key: one[key][0] for key in ("input_ids", "labels")} for one in documents])
    for batch in (packed(documents), rows):
        if batch is rows and lean:
            model.model.register_forward_hook(lambda *_: None)  # so the backbone returns whole states
        losses = []
        for one in documents:
            plain.model.rotary_emb = type(plain.model.rotary_emb)(config)  # it remembers lengths
            losses.append(plain(**one).loss)
        wanted = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
        assert_same_step(model(**batch).loss, model, wanted, plain)


@pytest.mark.parametrize("lean", [True, False])
@pytest.mark.parametrize("kind", ["router", "longrope", "dynamic"])
def test_each_document_gets_what_it_would_get_alone(ranks, kind, lean):
    ranks(2, alone_or_together, kind, lean)
