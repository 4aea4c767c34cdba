"""One conversation, in every layout, file format and encoding."""

import json
import shutil
import unicodedata

import datasets
import pytest
from PIL import Image

from sp_train.data import DataError, DataOptions
from sp_train.data.sources import all_rows, open_sources
from tests.data.helpers import assert_same, batches, chat, data_url, encode, processor, text, tokenizer, write

NAME = "qwen2_5_vl"
SYSTEM = {"role": "system", "content": "Sé breve.\u2028"}
REST = ["Both.", "Sure?", "Yes."]
SHAREGPT = {"messages": [SYSTEM, *chat("<image><image>Which?", *REST)["messages"]], "images": ["a.png", "b.png"]}


def typed(*images):
    contents = [[*images, text("Which?")], *([text(value)] for value in REST)]
    return [{"role": "system", "content": [text(SYSTEM["content"])]}, *chat(*contents)["messages"]]


def llava(question):
    names = ["System", "HUMAN", "GPT", "Human ", "gpt"]
    values = [SYSTEM["content"], question, *REST]
    turns = [{"from": name, "value": value} for name, value in zip(names, values, strict=True)]
    return {"id": 7, "conversations": turns, "image": ["a.png", "b.png"]}


@pytest.fixture
def expected(folder):
    messages = typed(*({"type": "image", "path": str(folder / name)} for name in ("a.png", "b.png")))
    batch = processor(NAME).apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    return {**batch, "labels": encode(folder, SHAREGPT, NAME)["labels"]}


def test_every_layout_gives_the_same_batch(folder, expected):
    urls = [data_url(Image.open(folder / name)) for name in ("a.png", "b.png")]
    (folder / "my photos").mkdir()
    shutil.copy(folder / "a.png", folder / "my photos" / unicodedata.normalize("NFD", "été 1.png"))
    rows = [
        SHAREGPT,
        llava("<image>\n<image>\nWhich?"),
        llava("<image>\r\n<image>\r\nWhich?"),
        llava("Which?"),
        {**llava("<img>a.png</img>\n<img> b.png </img>\nWhich?"), "image": None},
        {**llava("Which?"), "image": None, "image_paths": ["a.png", "b.png"]},
        {"messages": [SYSTEM, {"role": "user", "content": "Which?", "images": ["a.png", "b.png"]}, *typed()[2:]]},
        {**chat("Which?", *REST), "system": SYSTEM["content"], "images": ["a.png", "b.png"], "videos": []},
        {**SHAREGPT, "messages": json.dumps(SHAREGPT["messages"])},
        {**SHAREGPT, "images": ["my photos\\été 1.png", ".\\b.png"]},
        {**SHAREGPT, "images": [str(folder / "a.png"), (folder / "b.png").as_uri()]},
        {"messages": typed(*({"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls))},
        {"messages": typed({"type": "image_url", "image_url": "a.png"}, {"type": "image", "image": "b.png"})},
        {"messages": typed({"type": "image", "base64": urls[0].split(",")[1]}, {"type": "image", "url": "b.png"})},
        {"messages": typed(*({"type": "image", "path": p, "text": None, "index": None} for p in ("a.png", "b.png")))},
        {"messages": typed({"type": "image", "index": 1}, {"type": "image", "index": 0}), "images": ["b.png", "a.png"]},
        {"messages": typed({"type": "image"}, {"type": "image"}), "images": ["a.png", "b.png"], "text": None},
        {
            "system": SYSTEM["content"],
            "history": [["Which?", "Both."]],
            "instruction": "Sure?",
            "input": "",
            "output": "Yes.",
            "images": ["a.png", "b.png"],
        },
    ]
    found = batches(write(folder / "all.jsonl", rows), NAME)
    assert len(found) == len(rows)
    for batch in found:
        assert_same(batch, expected)


def test_alpaca_and_prompt_rows(folder):
    expected = encode(folder, chat("Add.\n\n2 and 2", "4"), "llama")
    for row in (
        {"instruction": "Add.", "input": "2 and 2", "output": 4, "text": "Below is an instruction"},
        {"prompt": "Add.\n\n2 and 2", "completion": "4"},
    ):
        assert_same(encode(folder, row, "llama"), expected)


def test_a_text_model_reads_a_marker_as_text(folder):
    assert "a <video> tag" in tokenizer("qwen2").decode(
        encode(folder, chat("a <video> tag", "ok"), "qwen2")["input_ids"][0]
    )


def test_html_stays_text(folder):
    html = 'Is <img>this</img> or <img src="a.png"> right?'
    assert html in tokenizer(NAME).decode(encode(folder, chat(html, "No."), NAME)["input_ids"][0])


LINE = json.dumps(SHAREGPT, ensure_ascii=False)
INDENTED = json.dumps(SHAREGPT, ensure_ascii=False, indent=2)
LAYOUTS = [
    f"{LINE}\n{LINE}",
    f"\n{LINE}\n \n\n{LINE}\n\n",
    f"{LINE}\n\ufeff{LINE}\n",
    f"{LINE},\n{LINE},\n",
    f"[{LINE},{LINE}]",
    f" [\n{INDENTED},\n{INDENTED},\n]\n",
    f"{INDENTED}\n{INDENTED}\n",
]


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_json_as_editors_save_it(folder, encoding):
    for number, content in enumerate(LAYOUTS, ENCODINGS.index(encoding)):  # each layout meets each line end twice
        (folder / "chat.json").write_text(content, encoding=encoding, newline=("\n", "\r\n", "\r")[number % 3])
        (sources,) = open_sources(folder / "chat.json", DataOptions())
        assert [row.load() for row in all_rows(sources)] == [SHAREGPT] * 2


@pytest.mark.parametrize("streaming", [False, True])
def test_tables_and_folders(folder, expected, streaming):
    by_path = typed({"type": "image", "path": "a.png"}, {"type": "image", "path": "b.png"})
    datasets.Dataset.from_list([{"messages": by_path}] * 2).to_parquet(folder / "paths.parquet")
    images = [Image.open(folder / name).copy() for name in ("a.png", "b.png")]
    by_index = typed({"type": "image", "index": 0}, {"type": "image", "index": 1})
    embedded = datasets.Dataset.from_list([{"messages": by_index, "images": images}] * 2)
    embedded.to_parquet(folder / "embedded.parquet")
    embedded.save_to_disk(folder.parent / "saved")
    datasets.DatasetDict(train=embedded, test=embedded.select([0])).save_to_disk(folder.parent / "splits")
    for name in ("repository/data", "lines"):
        (folder.parent / name).mkdir(parents=True)
    embedded.to_parquet(folder.parent / "repository/data/train-00000-of-00001.parquet")
    embedded.select([0]).to_parquet(folder.parent / "repository/data/test-00000-of-00001.parquet")
    (folder.parent / "lines/train.jsonl").write_text(f"{LINE}\n{LINE}\n", encoding="utf-16")
    (folder.parent / "lines/test.jsonl").write_text(f"{LINE}\n", encoding="utf-16")

    folders = [folder.parent / name for name in ("saved", "splits", "repository", "lines")]
    for source in (folder / "paths.parquet", folder / "embedded.parquet", *folders):
        root = str(folder) if source.name == "lines" else None
        first, second = batches(source, NAME, streaming=streaming, media_root=root)
        assert_same(first, expected)
        assert_same(second, expected)
    for source in folders[1:]:
        assert len(batches(source, NAME, streaming=streaming, media_root=str(folder), split="test")) == 1
        with pytest.raises(DataError, match="no split 'dev'"):
            batches(source, NAME, streaming=streaming, split="dev")


def test_a_name_goes_to_datasets(folder, monkeypatch):
    asked = []

    def load_dataset(*args, **kwargs):  # the hub serves no data sets where the tests run
        asked.append((args, kwargs))
        return datasets.Dataset.from_list([chat("a", "b")]).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    (batch,) = batches("some-lab/chats", "qwen2", streaming=True, subset="long", split="sft")
    assert_same(batch, encode(folder, chat("a", "b"), "qwen2"))
    assert asked == [(("some-lab/chats", "long"), {"split": "sft", "streaming": True})]


def test_each_file_has_its_own_media_folder(folder):
    (folder / "other").mkdir()
    shutil.copy(folder / "b.png", folder / "other" / "a.png")
    row = chat("What?", "That.", image="a.png")
    files = [write(folder / "x.jsonl", [row]), write(folder / "other" / "x.jsonl", [row])]
    first, second = batches(files, NAME)
    assert_same(first, encode(folder, row, NAME))
    assert_same(second, encode(folder, {**row, "image": "b.png"}, NAME))
    assert_same(batches(files[1], NAME, media_root=str(folder))[0], first)
