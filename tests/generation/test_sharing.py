"""Prompts that begin alike, and answers that are scored in their prefill, against the unpatched model."""

import random

import pytest
import torch

from sp_train.models.generation.scoring import generate_and_score
from tests.families.configs import family_config, with_long_memory
from tests.generation.checks import check_greedy, eval_pair
from tests.generation.test_greedy import CHUNKED, LATENT, WINDOWED, long_rotary
from tests.generation.test_vision import NO_PLACEHOLDERS
from tests.media.families import padded, sample, video, vision_pair
from tests.support.parity import VOCABULARY, text_config

MODELS = {
    "sliding": lambda: text_config("qwen2", **WINDOWED),
    "chunked": lambda: text_config("llama4_text", **CHUNKED),
    "latent": lambda: text_config("deepseek_v3", **LATENT),
    "long rotary": lambda: text_config("llama", **long_rotary(72)),
    "delta net": lambda: family_config("qwen3_5_text"),
    "sharded after the embedding": lambda: text_config("gpt2", num_key_value_heads=6),
    "indexed": lambda: family_config("qwen4_text"),
}


def tokens(draw, count):
    return [draw.randrange(3, VOCABULARY) for _ in range(count)]


def forest(draw):
    """Two trunks, a fork on a branch, a repeat, a row that another goes on from, and a row that shares nothing."""
    first, second, branch = tokens(draw, 33), tokens(draw, 20), tokens(draw, 17)
    long = first + branch + tokens(draw, 19)
    rows = [long, long, first + branch + tokens(draw, 1), first + tokens(draw, 2), first, tokens(draw, 5)]
    rows += [second + tokens(draw, draw.randint(1, 9)) for _ in range(2)]
    draw.shuffle(rows)
    return rows


def left_padded(rows, value=0):
    return torch.tensor([[value] * (max(map(len, rows)) - len(row)) + row for row in rows])


def batch_of(rows):
    return {"input_ids": left_padded(rows), "attention_mask": left_padded([[1] * len(row) for row in rows])}


def count_tokens(model):
    seen = []
    layer = next(module for module in model.modules() if type(module).__name__.endswith(("DecoderLayer", "Block")))
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    return seen


def trees(name, seed):
    model, plain = eval_pair(MODELS[name](), "sp_ring", prepare=with_long_memory)
    rows = forest(random.Random(seed))
    batch, seen = batch_of(rows), count_tokens(model)
    check_greedy(model, plain, batch, (None, 23), name)
    batch["attention_mask"][:, -3] = batch["attention_mask"][rows.index(min(rows, key=len)), -4] = 0
    got, wanted = check_greedy(model, plain, batch, (40,), f"{name}, with holes", output_hidden_states=True)
    real = batch["attention_mask"].bool()
    torch.testing.assert_close(*(out.hidden_states[0][-1][real] for out in (got, wanted)), rtol=1e-4, atol=2e-5)
    return seen[0], len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})


@pytest.mark.parametrize(("seed", "name"), list(enumerate(MODELS)))
def test_prompts_that_begin_alike_are_run_once(ranks, name, seed):
    results = ranks(2 + seed % 2, trees, name, seed)
    run, distinct = sum(count for count, _ in results), results[0][1]
    if name in ("sliding", "latent", "delta net"):
        assert distinct <= run <= distinct + 3  # a row runs its last token itself, and forks are not one token apart


def plain_logprobs(plain, ids, labelled, **media):
    logprobs = plain(input_ids=ids[None], **media).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[-labelled:, 0]


@torch.no_grad()
def scores(name, options):
    model, plain = eval_pair(MODELS[name](), "sp_auto", prepare=with_long_memory)
    draw = random.Random(0)
    document = tokens(draw, 40)
    prompts = [document + tokens(draw, count) for count in (18, 3)]
    answers = [(prompt, tokens(draw, count)) for prompt in prompts for count in (1, 6)]
    answers.append(answers[-1])
    batch = batch_of(prompts + [prompt + answer for prompt, answer in answers])
    batch["labels"] = left_padded([[], [], *([-100] * len(prompt) + answer for prompt, answer in answers)], -100)

    lengths = {"max_new_tokens": 4, "min_new_tokens": 4}
    new, logprobs = generate_and_score(model, batch, len(prompts), **lengths, **options)
    for got, prompt in zip(new, prompts, strict=True):
        assert torch.equal(got, plain.generate(torch.tensor([prompt]), **lengths)[0, -4:])
    for got, (prompt, answer) in zip(logprobs, answers, strict=True):
        torch.testing.assert_close(
            got[-len(answer) :], plain_logprobs(plain, torch.tensor(prompt + answer), len(answer))
        )
        assert not got[: -len(answer)].any()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sliding", {"prefill_chunk_size": 9}),
        ("sliding", {"use_cache": False}),
        ("indexed", {}),  # which has delta nets too
        ("sharded after the embedding", {}),
    ],
)
def test_answers_are_scored_in_the_prefill(ranks, name, options):
    ranks(2, scores, name, options)


def one_video(family):
    model, plain = (m.eval() for m in vision_pair(family, "sp_ring"))
    rows = [sample(family, 16, video(3), count, seed=1) for count in (5, 2, 9)]
    batch, seen = padded(rows, "left"), count_tokens(model.get_decoder())
    del batch["labels"]
    check_greedy(model, plain, batch, (None, 21), **NO_PLACEHOLDERS)
    return seen[0], batch["input_ids"].shape[1]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_questions_about_one_video_prefill_it_once(ranks, family):
    (first, longest), (second, _) = ranks(2, one_video, family)
    assert first + second <= longest + 5 + 2
