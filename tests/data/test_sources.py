"""Files of every kind, as people save them; folders; long documents; and mixes of sources."""

import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
from collections import Counter
from unittest import mock

import datasets
import pyarrow
import pytest
from torch.utils.data import DataLoader

from sp_train.data import DataError, DataOptions
from sp_train.data.chat.literal import LiteralTokenizer
from sp_train.data.sources import open_sources
from tests.data.helpers import SMOLLM, assert_same, batches, chat, prepare, tokenizer, write

ROWS = [
    {"prompt": "Which agent, Bond?", "completion": "007"},
    {"prompt": 'Café; "tea"?\nOr\tnot?', "completion": "1.50"},
    {"prompt": "[1] Which country?", "completion": "NA"},
]


def loaded(source, **options):
    return [row.load() for item in prepare(source, "qwen2", **options).dataset for row in item]


def as_csv(separator=",", newline="\n", above=(), below=()):
    text = io.StringIO()
    rows = [*above, ["prompt", "Completion "], *(list(row.values()) for row in ROWS), *below]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue().replace("\n", newline)


def test_csv_as_spreadsheets_save_it(folder):
    for name, content, encoding in [
        ("x.csv", as_csv(), "utf-8"),
        ("x.csv", as_csv(";", "\r\n"), "utf-8-sig"),
        ("x.tsv", as_csv("\t", "\r"), "utf-16"),
        ("x.csv", as_csv("|", above=[["Answers, 2024"], []], below=[["", ""], []]), "utf-8"),
        ("x.csv", as_csv("|").replace("|", ", ").replace("Which agent, Bond?", '"Which agent, Bond?"'), "utf-8"),
        ("x.csv", "sep=;\n" + as_csv(";"), "utf-8"),
    ]:
        (folder / name).write_text(content, encoding=encoding, newline="")
        assert loaded(folder / name) == ROWS
    (folder / "x.csv").write_text(as_csv() * 2)
    (folder / "x.tsv").unlink()
    assert loaded(folder) == ROWS * 2


def test_a_template_names_the_columns_of_a_csv_file(folder):
    (folder / "x.csv").write_text("Frage;answer\nWer?;Mara\n")
    assert loaded(folder / "x.csv", prompt_template="{Frage}") == [{"frage": "Wer?", "answer": "Mara"}]


def test_a_cell_may_be_long_or_hold_json(folder):
    row = chat("<image>" + "x" * 140_000, "!", images=["a.png"])
    with open(folder / "x.csv", "w", newline="") as file:
        csv.writer(file).writerows([list(row), map(json.dumps, row.values())])
    assert_same(batches(folder / "x.csv", "llava")[0], batches(write(folder / "x.jsonl", [row]), "llava")[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2\n", "no header row with a column named"),
        (b"prompt,completion,prompt\n", "two columns named 'prompt'"),
        (b"prompt,completion\nWell, why?,So.\n", r"row 1 \(line 2\): 3 cells are under 2"),
        (b'prompt,completion\na,"b\nc,d\n', "row 1 .*bad CSV"),
        (b"prompt,completion\na,caf\xe9\n", "0xe9 is not valid UTF-8"),
    ],
    ids=range(5),
)
def test_a_csv_file_that_is_ambiguous(folder, content, message):
    (folder / "x.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        loaded(folder / "x.csv")


@pytest.mark.parametrize("streaming", [False, True])
def test_compressed_files_and_patterns(folder, streaming):
    lines = write(folder / "x.jsonl", ROWS).read_bytes()
    packed = {
        "1.jsonl.gz": gzip.compress(lines[:50]) + gzip.compress(lines[50:]),
        "2.json.bz2": bz2.compress(json.dumps(ROWS, indent=1).encode("utf-16")),
        "3.csv.xz": lzma.compress(as_csv().encode()),
        "4.jsonl.zst": pyarrow.compress(lines, "zstd", asbytes=True),
        "5.txt": lines,  # JSON is told by its content
    }
    (folder / "parts").mkdir()
    for name, content in packed.items():
        (folder / "parts" / name).write_bytes(content)
    assert loaded(folder / "*" / "[1-5].*", streaming=streaming) == ROWS * 5
    assert (folder.parent / "cache" / "sp_train" / "unpacked").exists() != streaming
    assert loaded(shutil.make_archive(folder / "x", "zip", folder, "x.jsonl"), streaming=streaming) == ROWS
    (folder / "cut.jsonl.gz").write_bytes(gzip.compress(lines + b" " * 99_999)[:-9])
    with pytest.raises(DataError, match=r"cut\.jsonl\.gz.*Truncated"):
        loaded(folder / "cut.jsonl.gz")
    with pytest.raises(DataError, match="matches no data file"):
        loaded(folder / "*.parquet")


def test_a_text_file_is_one_document(folder):
    texts = {"b/train_station.txt": "Trains.\n\nAnd café.\n", "a.md": "[Link](x)", "unit_test.txt": "{braces}"}
    (folder / "b").mkdir()
    for (name, text), encoding in zip(texts.items(), ("utf-16", "utf-8-sig", "utf-8"), strict=True):
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    assert loaded(folder) == [{"text": texts[name]} for name in sorted(texts)]


def test_a_folder_loses_no_file_without_a_word(folder, caplog):
    (folder / "images" / "train").mkdir(parents=True)
    for number in range(5):
        shutil.copy(folder / "a.png", folder / "images" / "train" / f"{number}.png")
    for name in ("math", "code"):
        write(folder / f"{name}.jsonl", [{"text": name}])
    assert loaded(folder) == [{"text": "code"}, {"text": "math"}]
    assert "leaving out" not in caplog.text
    shutil.rmtree(folder / "images")
    write(folder / "chat_train.jsonl", [{"text": "chat"}])
    (folder / "notes.xlsx").touch()
    write(folder / "chat_test.jsonl", [{"text": "held out"}])
    assert loaded(folder) == [{"text": "chat"}, {"text": "code"}, {"text": "math"}]
    assert "leaving out chat_test.jsonl, notes.xlsx" in caplog.text
    (folder / "train").mkdir()  # from here on, `datasets` goes by the names of folders alone
    write(folder / "train" / "more.jsonl", [{"text": "more"}])
    assert sorted(row["text"] for row in loaded(folder)) == ["chat", "code", "math", "more"]
    assert loaded(folder, split="test") == [{"text": "held out"}]
    (held_out,) = open_sources(folder, DataOptions(), splits=("validation", "test", "train"))
    assert [source.name for source in held_out] == [str(folder / "chat_test.jsonl")]


def test_folders_that_datasets_lays_out(folder):
    arrow, card = folder.parent / "arrow", folder.parent / "card"
    datasets.Dataset.from_list(ROWS).save_to_disk(arrow)
    (arrow / "state.json").rename(arrow / "LICENSE.txt")
    assert loaded(arrow) == ROWS
    card.mkdir()
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in "ab")
    (card / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    lettered(card, a=2, b=1)
    assert loaded(card, subset="b") == [{"text": "b0"}]


@pytest.mark.parametrize("name", ["llama", SMOLLM])
def test_windows_hold_every_token_of_a_document(folder, name):
    text = " ".join(f"the café {number} ☕ <|eot_id|><|im_end|>" for number in range(60))
    path, ours = write(folder / "x.jsonl", [{"text": text}]), tokenizer(name)
    start = [ours.bos_token_id] if name == "llama" else []
    for limit in (37, 64):
        windows = [batch["input_ids"][0].tolist() for batch in batches(path, name, max_length=limit, too_long="split")]
        assert all(limit - 4 <= len(window) <= limit for window in windows[:-1])
        assert all(window[: len(start)] == start for window in windows)
        joined = [id_ for window in windows for id_ in window[len(start) :]]
        assert joined == [*ours.encode(text, add_special_tokens=False, split_special_tokens=True), ours.eos_token_id]
    data = prepare(path, name, pack=64, too_long="split")
    assert (data.summary.tokens, data.summary.dropped) == (sum(map(len, windows)), 0)


@pytest.mark.parametrize("as_row", [lambda text: {"text": text}, lambda text: chat("?", text)], ids=["text", "chat"])
def test_little_of_an_over_long_row_is_tokenized(folder, as_row):
    long, short = (write(folder / f"{words}.jsonl", [as_row("a few words " * words)]) for words in (100_000, 200))
    expected = batches(short, SMOLLM)[0]["input_ids"][:, :100]
    real = LiteralTokenizer._tokenize
    with mock.patch.object(LiteralTokenizer, "_tokenize", autospec=True, side_effect=real) as tokenize:
        assert batches(long, SMOLLM, max_length=100, too_long="cut")[0]["input_ids"].equal(expected)
        with pytest.raises(DataError, match="1 dropped as too long"):
            prepare(long, SMOLLM, max_length=100)
    assert max(len(call.args[1]) for call in tokenize.call_args_list) < 2000


def lettered(folder, **counts):
    return [write(folder / f"{x}.jsonl", [{"text": f"{x}{n}"} for n in range(count)]) for x, count in counts.items()]


@pytest.mark.parametrize("streaming", [False, True])
def test_repeats_and_weights(folder, streaming):
    def taken(**options):
        return Counter(row["text"] for row in loaded(lettered(folder, a=2, b=6), streaming=streaming, **options))

    assert taken(repeats=[3, 0.5]) == {"a0": 3, "a1": 3, "b1": 1, "b2": 1, "b5": 1}
    assert taken(source_weights=[0.75, 0.25]) == {"a0": 9, "a1": 9, **{f"b{n}": 1 for n in range(6)}}
    with pytest.raises(DataError, match=r"1 number.* for 2 source"):
        taken(source_weights=[1])


def test_a_shuffled_stream_follows_its_seed_and_epoch(folder):
    def order(seed=0, epoch=0, workers=0):
        stream = prepare(lettered(folder, a=20, b=20), "qwen2", seed, streaming=True, shuffle_buffer=8).dataset
        stream.set_epoch(epoch)
        loader = DataLoader(stream, None, num_workers=workers, collate_fn=lambda item: item[0].load()["text"])
        return list(loader)

    first, in_files = order(), [f"{x}{n}" for x in "ab" for n in range(20)]
    assert first == order(workers=2) != in_files
    assert sorted(first) == sorted(order(epoch=1)) == sorted(in_files)
    assert order(seed=1) != first != order(epoch=1)
