"""Reading a letter out of a reply, and which rows share a batch."""

import pytest

from sp_train.data import DataOptions
from sp_train.data.encode import SampleEncoder
from sp_train.data.questions import Question
from sp_train.data.sources import all_rows, open_sources
from sp_train.evaluation import EvaluationOptions
from sp_train.evaluation.answers import Answer
from sp_train.evaluation.measures import Measures, chosen_letter, without_reasoning
from sp_train.evaluation.plan import Cost, Planner
from tests.evaluation.cases import write_rows
from tests.support.processors import tiny_processor

CHOICES = {"A": "An owl", "B": "A cod", "C": "An elk", "D": "B"}
REPLIES = {
    "B": "B",
    " (c).": "C",
    "B. A cod": "B",
    "**C**": "C",
    "a cod.": "B",
    "A cod swims by, so the answer is B.": "B",
    "Answer: **C**": "C",
    "Option A, no. The correct answer is (C) an elk": "C",
    "<think>The answer is A.</think>\n\nB": "B",
    "So it is \\boxed{C}": "C",
    "<answer>B</answer>": "B",
    "It must be (B), the cod.": "B",
    "The answer is B. Option (A) is wrong.": "B",
    "The answer is (B), not option A.": "B",
    "B. The cod. Option A, the owl, never appears.": "B",
    "Option C is correct": "C",
    "<think>Maybe (A). Or (C), since": None,
    "A bird flies by.": None,
    "The answer is A bird.": None,
    "E": None,
    "": None,
}


@pytest.mark.parametrize("reply", REPLIES)
def test_the_letter_that_a_reply_names(reply):
    assert chosen_letter(without_reasoning(reply), CHOICES) == REPLIES[reply]


@pytest.mark.parametrize(
    ("row", "reply", "scores"),
    [
        ({"answer": "Paris"}, "<think>Rome?</think> paris.", {"exact_match": 1}),
        ({"answer": "Paris"}, "Paris, France", {"exact_match": 0}),
        ({"options": ["owl", "cod"], "answer": "cod"}, "Cod", {"exact_match": 1, "choice": 1}),
        ({"options": ["owl", "cod"], "answer": 1}, "B. cod", {"exact_match": 0, "choice": 1}),
        ({"question": "Which?\nA. owl\nB. cod", "answer": "B"}, "A", {"exact_match": 0, "choice": 0}),
        ({}, "Paris", {}),
    ],
)
def test_scores_of_a_reply(tmp_path, row, reply, scores):
    (sources,) = open_sources(write_rows(tmp_path / "row.jsonl", [{"question": "Which?"} | row]), DataOptions())
    question = Question(next(all_rows(sources)), SampleEncoder(tiny_processor("qwen2"), DataOptions()))
    assert Measures(EvaluationOptions())(question, Answer(reply)) == scores


def rows_of(subjects, shares=True, **options):
    return [[cost.row for cost in batch] for batch in Planner(EvaluationOptions(**options), shares).batches(subjects)]


def test_a_long_video_has_all_its_questions_in_one_batch_and_short_rows_fill_others():
    video = [Cost(row, True, 2, 99_990, 100_000, 200_000, 100_050, 100_050 if row == 0 else 50) for row in range(8)]
    short = [[Cost(row, True, 2, 390, 400, 800, 410, 410)] for row in range(8, 13)]
    assert rows_of([*short, video], batch_tokens=1000) == [[*range(8)], [8, 9], [10, 11], [12]]
    assert rows_of([video], batch_size=5) == [[0, 1, 2, 3, 4], [5, 6, 7]]
    assert rows_of([video], shares=False) == [[row] for row in range(8)]
