"""Samples that begin alike are put into one row: the branches of a conversation, and questions about one thing."""

import re

import numpy as np
import pytest

from sp_train.cli import main
from sp_train.data import DataOptions, prepare_data
from tests.data.helpers import batches, chat, prepare, processor, published, write, write_video
from tests.support.processors import save_tiny_model

QWEN3 = published("qwen3")
TURNS = [
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": "A1", "reasoning_content": "T1"},
    {"role": "user", "content": "Q2"},
    {"role": "assistant", "content": "", "reasoning_content": "T2", "tool_calls": [{"name": "f", "arguments": {}}]},
    {"role": "tool", "content": "R"},
    {"role": "assistant", "content": "A2", "reasoning_content": "T3"},
    {"role": "user", "content": "Q3"},
    {"role": "assistant", "content": "A3", "reasoning_content": "T4", "weight": 0},
    {"role": "user", "content": "Q4"},
    {"role": "assistant", "content": "A4", "reasoning_content": "T5"},
]


def predictions(batch):
    """Each labelled token, together with all that the model sees before it."""
    ids, labels, positions = (batch[key][0].tolist() for key in ("input_ids", "labels", "position_ids"))
    return [tuple(ids[at - positions[at] : at + 1]) for at, label in enumerate(labels) if label != -100]


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"pack": 300}])
def test_each_turn_is_learnt_once_in_the_context_it_had(folder, options):
    expected = []
    for number in (1, 3, 5, 9):
        prompt = QWEN3.apply_chat_template(TURNS[:number], add_generation_prompt=True)["input_ids"]
        whole = QWEN3.apply_chat_template(TURNS[: number + 1])["input_ids"][:-1]  # without the last line break
        expected += [tuple(whole[: at + 1]) for at in range(len(prompt), len(whole))]
    found = batches(write(folder / "x.jsonl", [{"messages": TURNS}]), QWEN3, branch_turns=True, **options)
    assert sorted(prediction for batch in found for prediction in predictions(batch)) == sorted(expected)
    assert sum(int((batch["position_ids"] == 0).sum()) for batch in found) == 3  # the call lies on its answer's way
    assert len(found) == (2 if "pack" in options else 1)


def test_a_conversation_that_loses_nothing_is_not_branched(folder):
    rows = [{"messages": TURNS}, chat("a", "b", "c", "d")]
    data = prepare(write(folder / "x.jsonl", rows), QWEN3, branch_turns=True)
    assert [len(item) for item in data.dataset] == [3, 1]
    assert not data.summary.notes


@pytest.fixture
def questions(folder):
    for name in ("v.mp4", "w.mp4"):
        write_video(folder / name)
    rows = [chat(f"<video>{number}?", "Yes.", video=f"{name}.mp4") for number, name in enumerate("vwvwv")]
    rows += [chat(letter * 1100 + f"{number}?", "No.") for number, letter in enumerate("xyx")]
    return write(folder / "x.jsonl", [*rows, chat("Hi", "Hello"), chat("Hi", "Hi")])


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_about_one_video_or_document_are_grouped(questions, streaming):
    def groups(**options):
        data = prepare(questions, "qwen2_5_vl", streaming=streaming, **options)
        return sorted([row.place.row for row in item] for item in data.dataset)

    assert groups(group_by_prefix=8) == [[1, 3, 5], [2, 4], [6, 8], [7], [9], [10]]
    assert groups(group_by_prefix=2) == [[1, 3], [2, 4], [5], [6, 8], [7], [9], [10]]


def test_only_what_will_be_shared_is_grouped_and_within_the_limit(questions):
    def sizes(source, **options):
        return sorted(map(len, prepare(source, "qwen2_5_vl", group_by_prefix=8, **options).dataset))

    asked = [chat(f"{number}? <video>", "Yes.", video="v.mp4") for number in range(2)]
    told = [chat("<video>?", "Yes.", video="v.mp4", system=system) for system in ("Be brief.", "Be kind.")]
    assert sizes(write(questions.parent / "y.jsonl", asked + told)) == [1] * 4
    slight = [chat(f"{number}" * 20_000, "No.", system="x" * 1100, image="a.png") for number in range(2)]
    assert sizes(write(questions.parent / "y.jsonl", slight)) == [1, 1]  # a model shares no start as small as theirs
    limit = 2 * prepare(questions, "qwen2_5_vl").dataset.lengths[0]
    assert sizes(questions, max_length=int(limit)) == [1, 1, 1, 2, 2]
    unshared = prepare_data(questions, processor("qwen2_5_vl"), DataOptions(group_by_prefix=8), shares_prefixes=False)
    assert len(unshared.dataset) == 10


def test_an_item_knows_its_tokens(questions):
    data = prepare(questions, "qwen2_5_vl", group_by_prefix=8, pack=1500)
    assert data.dataset.lengths.max() <= 1500
    for index, item in enumerate(data.dataset):
        positions = data.collator([item])["position_ids"][0]
        assert len(positions) == data.dataset.lengths[index]
        assert np.diff([*np.flatnonzero(positions == 0), len(positions)]).tolist() == data.dataset.sample_lengths(index)


def test_the_command_says_what_grouping_would_save(questions, capsys):
    model = save_tiny_model("qwen2_5_vl", questions.parent / "model")
    ids = [batch["input_ids"][0].tolist() for batch in batches(questions, "qwen2_5_vl")]
    shared = [np.argmax(np.not_equal(ids[one], ids[other])) for one, other in ((0, 2), (0, 4), (1, 3), (5, 7))]
    assert main(["data", str(questions), "--model", str(model)]) == 0
    saved = re.search(r"--group-by-prefix 8 would save computing about ([\d,]+) tokens", capsys.readouterr().out)
    assert int(saved[1].replace(",", "")) == sum(tokens // 16 * 16 for tokens in shared) > 1100
    job = write(questions.parent / "job.yaml", [{"model": model, "lora": {"lora_dropout": 0.1}}])
    assert main(["data", str(job), str(questions), "--group-by-prefix", "8"]) == 0
    assert re.search("would save nothing.*dropout is on", capsys.readouterr().out)
