"""A prompt that is built from columns has all their text, or the row is refused. Each is held to its plain twin."""

import csv
import json

import pytest

from sp_train.data import DataError, DataOptions
from sp_train.data.encode import SampleEncoder
from sp_train.data.questions import Question
from sp_train.data.sources import all_rows, open_sources
from tests.data.helpers import assert_same, batches, chat, encode, prepare, processor, published, write

STORY = "Mara rang at six."
FISH = "Which is a fish?\nA. owl\nB. cod"
ASK = {"question": "Which is a fish?"}
EARLIER = chat("Hi", "Hello")["messages"]
TWINS = [
    ({"prompt": "Translate.", "input": "cat", "output": "chat"}, "Translate.\n\ncat", "chat"),
    ({"prompt": "Translate.", "input": "a", "response": "un"}, "Translate.\n\na", "un"),
    ({"question": "Who?", "input": STORY, "output": "Mara"}, f"{STORY}\n\nWho?", "Mara"),
    ({"prompt": "Who?", "context": STORY, "completion": "Mara"}, f"Who?\n\n{STORY}", "Mara"),
    ({"input": "Who?", "context": [STORY, "Bo did not."], "output": "Mara"}, f"{STORY}\n\nBo did not.\n\nWho?", "Mara"),
    ({"instruction": "Who?", "input": "", "context": STORY, "output": "Mara"}, f"Who?\n\n{STORY}", "Mara"),
    ({"instruction": "Be brief.", "question": "Who?", "answer": "Mara"}, "Be brief.\n\nWho?", "Mara"),
    ({"text": STORY, "question": "Who?", "answer": "Mara"}, f"{STORY}\n\nWho?", "Mara"),
    ({"instruction": "Shorten.", "text": STORY, "output": "Mara rang"}, f"Shorten.\n\n{STORY}", "Mara rang"),
    ({"problem": "2+2?", "solution": "4", "level": "Level 1", "tags": ["sums", "easy"], "id": 7}, "2+2?", "4"),
    ({"messages": chat("Who?")["messages"], "response": "Mara", "notes": STORY}, "Who?", "Mara"),
    ({"messages": [], "question": "Who?", "document": "doc_17", "answer": "Mara"}, "Who?", "Mara"),
    ({"prompt": "", "completion": "Mara"}, "", "Mara"),
    # Columns that only repeat others
    ({"prompt": f"{STORY} Who?", "context": STORY, "completion": "Mara"}, f"{STORY} Who?", "Mara"),
    ({"instruction": "Who?", "output": "Mara", "prompt": "### Task: Who?\n### Answer: Mara"}, "Who?", "Mara"),
    # Multiple choice
    ({**ASK, "options": ["A. owl", "B. cod"], "answer": "B"}, FISH, "B"),
    ({**ASK, "choices": ["owl", "cod"], "answer": 1}, FISH, "B"),
    ({**ASK, "candidates": ["owl", "cod"], "answer": "cod"}, FISH, "cod"),
    ({**ASK, "options": {"A": "owl", "B": "cod"}, "answer_idx": "B"}, FISH, "B"),
    ({**ASK, "options": "['owl' 'cod']", "label": 0}, FISH, "A"),
    ({**ASK, "choices": {"text": ["owl", "cod"], "label": ["1", "2"]}, "answerKey": "2"}, FISH, "B"),
    ({**ASK, "options": ["owl", "cod"], "answer": "A", "label": 0}, FISH, "A"),
    ({**ASK, "A": "owl", "B": "cod", "C": None, "answer": "B"}, FISH, "B"),
    ({**ASK, "a0": "owl", "a1": "cod", "answer": 1.0}, FISH, "B"),
    ({**ASK, "option1": "owl", "option2": "cod", "answer": "2"}, FISH, "B"),
    ({"question": FISH, "options": ["owl", "cod"], "answer": 1}, FISH, "B"),
    ({"messages": chat("Which is a fish?")["messages"], "options": ["owl", "cod"], "answer": 1}, FISH, "B"),
    ({"question": "How many?", "options": ["1", "2"], "answer": "1"}, "How many?\nA. 1\nB. 2", "1"),
]


def test_the_usual_combinations(folder):
    found = batches(write(folder / "x.jsonl", [row for row, *_ in TWINS]), "qwen2")
    expected = batches(write(folder / "y.jsonl", [chat(*texts) for _, *texts in TWINS]), "qwen2")
    for batch, twin, (row, *_) in zip(found, expected, TWINS, strict=True):
        assert batch["input_ids"].equal(twin["input_ids"]) and batch["labels"].equal(twin["labels"]), row


def test_the_prompt_of_a_pair(folder):
    def pair(row):
        return encode(folder, {"chosen": "B", "rejected": "A"} | row, "qwen2", preference=True)

    for row, prompt in [
        ({"problem": "2+2?"}, "2+2?"),
        ({"prompt": "Translate.", "input": "cat"}, "Translate.\n\ncat"),
        ({"context": [*EARLIER, *chat("Who?")["messages"]]}, [*EARLIER, *chat("Who?")["messages"]]),
        ({"context": EARLIER, "question": "Who?"}, [*EARLIER, *chat("Who?")["messages"]]),
        ({**ASK, "choices": ["owl", "cod"], "chosen": 1, "rejected": 0}, FISH),
    ]:
        assert_same(pair(row), pair({"prompt": prompt}))
    for row in ({"prompt": "Who?", "story": STORY}, {"story": STORY}):
        with pytest.raises(DataError, match="`story` holds text"):
            pair(row)


@pytest.mark.parametrize(
    "value",
    [STORY, "def f():\n  pass", "玛拉六点打来电话。", ["owl", "cod"], '["owl", "cod"]', {"notes": [STORY]}, "b.png"],
    ids=range(7),
)
def test_a_column_that_would_be_left_out_stops_the_run(folder, value):
    path = write(folder / "x.jsonl", [{"question": "Who?", "Extra": value, "answer": "Mara"}])
    with pytest.raises(DataError, match=r"row 1: `extra` holds .*--prompt-template.*--ignore-keys extra"):
        prepare(path, "qwen2", skip_bad_rows=True)
    twin = encode(folder, chat("Who?", "Mara", extra=value), "qwen2")  # beside a whole conversation, it is metadata
    assert_same(batches(path, "qwen2", ignore_keys=["Extra"])[0], twin)


def test_a_prompt_beside_unanswered_turns_stops_the_run(folder):
    row = {"messages": [{"role": "system", "content": "Be brief."}], "question": "Who?", "answer": "Mara"}
    with pytest.raises(DataError, match="--ignore-keys question"):
        encode(folder, row, "qwen2")


def test_a_prompt_of_an_unknown_shape_is_never_left_empty(folder):
    for prompt in ({"prompt": [{"role": "narrator", "content": "Hi"}]}, {"input": {"x": 1}}, {"document": "doc_17"}):
        with pytest.raises(DataError, match=r"unknown role|no prompt can be made"):
            encode(folder, prompt | {"answer": "Mara"}, "qwen2")


def test_an_ignored_column_takes_nothing_from_the_turns(folder):
    row = {"prompt": [*EARLIER, *chat("Who?")["messages"]], "completion": "Mara"}
    found = encode(folder, row | {"content": STORY, "weight": 3}, "qwen2", ignore_keys=["content", "weight"])
    assert_same(found, encode(folder, row, "qwen2"))


def test_an_answer_that_could_name_two_options_or_none_stops_the_run(folder):
    with open(folder / "x.csv", "w", newline="") as file:
        csv.writer(file).writerows([["question", "choices", "answer"], ["How many?", json.dumps(["1", "2"]), 1]])
    write(folder / "x.jsonl", [{"question": "Which?", "choices": ["owl", "cod"], "answer": 2}])
    for name, message in (("x.csv", "both an option and the index"), ("x.jsonl", "count from 0 to 1")):
        with pytest.raises(DataError, match=message):
            prepare(folder / name, "qwen2", skip_bad_rows=True)


def test_a_prompt_template(folder):
    row = {
        "Story": STORY,
        "chart": "b.png",
        "q": "Which?",
        "options": ["owl", "cod"],
        "answer": 1,
        "image_note": "Why.",
    }
    template = "{chart}{story}{hint?}{image_note}\nQ: {q}\n{options}\nUse {{braces}} or {}."
    twin = chat(f"<image>{STORY}Why.\nQ: Which?\nA. owl\nB. cod\nUse {{braces}} or {{}}.", "B", image="b.png")
    assert_same(encode(folder, row, "qwen2_5_vl", prompt_template=template), encode(folder, twin, "qwen2_5_vl"))
    with pytest.raises(DataError, match=r"names `stroy`, which this row lacks\. Did you mean 'story'"):
        encode(folder, row, "qwen2", prompt_template="{stroy}")
    with pytest.raises(DataError, match="names no column"):
        DataOptions(prompt_template="{{ story }}")


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5_vl"])
def test_questions_have_the_prompts_that_transformers_would_serve(folder, name):
    ours = published(name) if name == "qwen3" else processor(name)
    rows = [
        {"question_id": "q1", "question": "Which is a fish?", "candidates": ["owl", "cod"], "answer": "cod"},
        {**ASK, "options": ["A. owl", "B. cod"]},
        chat("Hi", "Hello", "Who?", "<think>Hm.</think>Mara"),
        chat("Hi", "Hello", "Who?"),
        chat("Hi", "Hello", "Who?", ""),
    ]
    prompts = [chat(FISH), chat(FISH), rows[3], rows[3], rows[3]]
    options = DataOptions(max_length=8)
    encoder, (sources,) = SampleEncoder(ours, options), open_sources(write(folder / "x.jsonl", rows), options)
    questions = [Question(row, encoder) for row in all_rows(sources)]
    assert [each.reference for each in questions] == ["B", None, "Mara", None, None]
    assert (questions[0].id, questions[1].id) == ("q1", None)
    assert questions[0].choices == questions[1].choices == {"A": "owl", "B": "cod"}
    for question, prompt in zip(questions, prompts, strict=True):
        served = ours.apply_chat_template(prompt["messages"], add_generation_prompt=True, tokenize=False)
        assert encoder.tokenizer.decode(question.prompt().input_ids) == served
        assert (question.answered() is None) == (question.reference is None)
    assert questions[2].answered().labels.tolist() == encode(folder, rows[2], ours)["labels"][0].tolist()
    twin = encode(folder, {"prompt": rows[3]["messages"], "completion": "Bo"}, ours)
    assert questions[3].answered("Bo").labels.tolist() == twin["labels"][0].tolist()


def test_options_in_a_questions_text_and_how_its_answer_writes_them(folder):
    forms = {"B": "A", "cod": "owl", "B. cod": "A. owl", "(B)": "(A)"}
    rows = [chat(f"{FISH}\nAnswer briefly.", answer) for answer in (*forms, "Neither.")]
    (sources,) = open_sources(write(folder / "x.jsonl", rows), DataOptions())
    *questions, free = (Question(row, SampleEncoder(processor("qwen2"), DataOptions())) for row in all_rows(sources))
    assert [(each.reference, each.option_as_answer("A")) for each in questions] == [("B", a) for a in forms.values()]
    assert (questions[0].choices, free.choices, free.reference) == ({"A": "owl", "B": "cod"}, {}, "Neither.")
