"""Chosen and rejected answers, in the layouts of TRL, LLaMA-Factory and ms-swift."""

import pytest
import torch

from sp_train.data import DataError, DataOptions
from tests.data.helpers import assert_same, chat, labelled_spans, prepare, tokenizer, write, write_video

HISTORY = chat("Hi", "Hello", "2+2?")["messages"]
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("4", "Five"))
LAYOUTS = [
    {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
    {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
    {"prompt": "Hi", "chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD], "score_chosen": 9},
    {"conversations": HISTORY, "chosen": {"from": "gpt", "value": "4"}, "rejected": {"from": "gpt", "value": "Five"}},
    {"instruction": "2+2?", "history": [["Hi", "Hello"]], "chosen": "4", "rejected": "Five"},
    {"question": "2+2?", "history": [["Hi", "Hello"]], "chosen": 4, "rejected": "Five"},
    {"messages": [*HISTORY, GOOD], "rejected_response": "Five"},
    {"messages": [*HISTORY, GOOD], "rejected_messages": [*HISTORY, BAD]},
]


def supervised(folder, name, conversations, **media):
    """The batch of the same rows when only their last turns are learnt."""
    rows = [{"prompt": turns[:-1], "completion": turns[-1:], **media} for turns in conversations]
    data = prepare(write(folder / "supervised.jsonl", rows), name)
    return data.collator(list(data.dataset))


def test_every_layout_gives_the_chosen_rows_and_then_the_rejected(folder):
    data = prepare(write(folder / "x.jsonl", LAYOUTS), "qwen2", preference=True)
    expected = supervised(folder, "qwen2", [[*HISTORY, answer] for answer in (GOOD, BAD) for _ in LAYOUTS])
    assert_same(data.collator(list(data.dataset)), expected)
    assert data.dataset.lengths.tolist() == expected["attention_mask"].sum(1).view(2, -1).sum(0).tolist()
    assert data.summary.longest == expected["input_ids"].shape[1]
    assert (data.collator([data.dataset[0], []])["labels"] != -100).any(1).tolist() == [True, False, True, False]


@pytest.mark.parametrize("streaming", [False, True])
def test_both_sides_see_the_media(folder, streaming):
    write_video(folder / "v.mp4")
    question, media = chat("<image><video>What?")["messages"], {"images": ["a.png"], "videos": ["v.mp4"]}
    row = {"prompt": question, "chosen": [GOOD], "rejected": [BAD], **media}
    data = prepare(write(folder / "x.jsonl", [row]), "qwen2_5_vl", preference=True, streaming=streaming)
    expected = supervised(folder, "qwen2_5_vl", [[*question, GOOD], [*question, BAD]], **media)
    assert_same(data.collator(list(data.dataset)), expected)


def test_two_texts_share_their_start_as_the_prompt(folder):
    row = {"chosen": "Human: 2+2? Assistant: 4", "rejected": "Human: 2+2? Assistant: Five"}
    data = prepare(write(folder / "x.jsonl", [row]), "llama", preference=True)
    spans = [
        labelled_spans({"labels": labels[None]}, tokenizer("llama"))
        for labels in data.collator([data.dataset[0]])["labels"]
    ]
    assert spans == [[" 4<|eot_id|>"], [" Five<|eot_id|>"]]


def test_a_pair_is_dropped_or_cut_as_one(folder):
    rows = [{"prompt": "?", "chosen": "a", "rejected": "b" * length} for length in (1, 99)]
    path = write(folder / "x.jsonl", rows)
    assert len(prepare(path, "qwen2", preference=True, max_length=50).dataset) == 1
    data = prepare(path, "qwen2", preference=True, max_length=50, too_long="cut")
    assert data.collator([data.dataset[1]])["input_ids"].shape == torch.Size([2, 50])


def test_supervised_training_says_what_the_rows_are(folder):
    for row in LAYOUTS:
        with pytest.raises(DataError, match=r"row 1: this is a preference row.*--dpo") as raised:
            prepare(write(folder / "x.jsonl", [row]), "qwen2", skip_bad_rows=True)
        assert "skip" not in str(raised.value).partition("row 1")[2]
    repeated = {**LAYOUTS[2], "messages": [*HISTORY, GOOD]}
    assert prepare(write(folder / "x.jsonl", [repeated]), "qwen2").summary.notes["chosen"] == {"`messages`": 1}


def test_what_is_no_pair(folder):
    for row, cause in [
        (chat("a", "b"), "needs `chosen` and `rejected`"),
        ({"prompt": "?", "chosen": "a", "rejected": "a"}, "do not differ"),
        ({"prompt": "?", "rejected": "a"}, "no answer"),
        ({"chosen": chat("a", "b")["messages"], "rejected": chat("c", "d")["messages"]}, "different prompts"),
    ]:
        with pytest.raises(DataError, match=cause):
            prepare(write(folder / "x.jsonl", [row]), "qwen2", preference=True)
    with pytest.raises(DataError, match="--pack"):
        DataOptions(preference=True, pack=64)
