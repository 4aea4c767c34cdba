"""The needle-in-a-haystack recipe, on tiny random models."""

import json
import random
from argparse import Namespace

import pytest
import torch
from PIL import Image

from recipes import needle
from tests.support.processors import save_tiny_model, tiny_model


@pytest.mark.parametrize(
    ("kind", "family", "lengths", "size"),
    [("text", "llama", [150, 200], 1), ("video", "smolvlm", [2, 3], 2), ("video", "qwen3_vl", [4], 2)],
)
def test_answers_are_the_plain_models(ranks, tmp_path, kind, family, lengths, size):
    folder = save_tiny_model(family, tmp_path / family)
    grid = ["--lengths", *map(str, lengths), "--depths", "0", "1", "--max-new-tokens", "2", "--prefill-chunk", "128"]
    ranks(2, needle.main, [kind, folder, *grid, "--size", str(size), "--output", str(tmp_path)])

    results = json.loads((tmp_path / f"{kind}.json").read_text())
    model, haystack = tiny_model(family).eval(), needle.HAYSTACKS[kind](folder, None)
    args = Namespace(seed=0, max_new_tokens=2)
    assert results["trials"] == [needle.run_trial(model, haystack, args, n, d, 0) for n in lengths for d in (0.0, 1.0)]
    assert Image.open(tmp_path / f"{kind}.png").width > 400


@pytest.mark.parametrize("own_text", [None, "Es war einmal ein König. Er schlief!\n"])
def test_the_needle_lies_at_its_depth_in_a_prompt_of_its_length(tmp_path, own_text):
    source = own_text and tmp_path / "hay.txt"
    if source:
        source.write_text(own_text, encoding="utf-8")
    haystack = needle.TextHaystack(save_tiny_model("llama", tmp_path), source)
    for depth in (0, 0.3, 1):
        inputs, secret = haystack.trial(4000, depth, random.Random(0))
        text = haystack.tokenizer.decode(inputs["input_ids"][0])
        assert abs(inputs["input_ids"].shape[1] - 4000) <= 3
        assert text.count(secret) == 1
        assert text.index(secret) / len(text) == pytest.approx(depth, abs=0.04)
        assert ("König" in text) == bool(own_text)


def test_only_the_whole_secret_counts(tmp_path):
    haystack = needle.TextHaystack(save_tiny_model("llama", tmp_path), None)
    _, secret = haystack.trial(200, 0.5, random.Random("0 200 0.5 0"))

    def trial(answer):
        def generate(input_ids, **_):
            return torch.cat([input_ids, torch.tensor([haystack.encode(answer)])], 1)

        model = Namespace(device="cpu", generate=generate)
        return needle.run_trial(model, haystack, Namespace(seed=0, max_new_tokens=9), 200, 0.5, 0)

    trials = [trial(answer) for answer in (f"It is {secret}.", f"{secret}7", secret[:4], "")]
    assert [each["found"] for each in trials] == [True, False, False, False]
    assert needle.accuracy_of(trials, [200], [0.5]) == [[0.25]]


@pytest.mark.parametrize("bad", [["--depths", "50"], ["--trials", "0"], ["--haystack", "missing.txt"]])
def test_bad_arguments(capsys, bad):
    with pytest.raises(SystemExit):
        needle.parse_arguments(["text", "model", "--lengths", "200", *bad])
    assert bad[0] in capsys.readouterr().err.splitlines()[-1]
