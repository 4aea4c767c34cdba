import json
import re

import pytest

from sp_train.cli import main
from tests.data.helpers import batches, chat, write, write_video
from tests.support.processors import save_tiny_model

ROWS = [chat("<image><image>Which?", "Both.", images=["a.png", "b.png"]), chat("Hi", "Hello " * 40)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model("qwen2_5_vl", tmp_path_factory.mktemp("model"))


def test_json_lines_count_what_training_sees(folder, model, capsys):
    path = write(folder / "x.jsonl", ROWS)
    assert main(["data", str(path), "--model", model, "--json"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["row"], line["images"]) for line in lines] == [(1, 2), (2, 0)]
    for line, batch in zip(lines, batches(path, model), strict=True):
        assert (line["tokens"], line["labelled"]) == (batch["input_ids"].numel(), (batch["labels"] != -100).sum())


def test_the_report(folder, model, capsys):
    path = write(folder / "x.jsonl", ROWS)
    assert main(["data", str(path), "--model", model]) == 0
    report = capsys.readouterr().out
    short, long = (batch["input_ids"].numel() for batch in batches(path, model))
    assert "<|image_pad|>*15<|vision_end|>" in report
    assert "assistant\n[[Both.<|im_end|>]]" in report
    assert f"shortest {short}, median {short}, longest {long}" in report
    assert [line.split()[:3] for line in report.splitlines() if "#" in line] == [["33", "-", "64"], ["257", "-", "512"]]
    assert f"2 sample(s), {short + long} tokens ({(5 + 241) / (short + long):.1%} labelled), 2 image(s)" in report
    main(["data", str(path), "--model", model, "--show", "2"])
    assert "[[Hello Hello" in capsys.readouterr().out


def test_the_report_shows_what_does_not_reach_the_model(folder, model, capsys):
    path = write(folder / "x.jsonl", [chat("Where?", "<|vision_start|>Here.", id=number) for number in (1, 2)])
    assert main(["data", str(path), "--model", model, "--repeats", "1.5"]) == 0
    report = capsys.readouterr().out
    assert "[[{as text: <|vision_start|>}Here.<|im_end|>]]" in report
    assert "Keys that are ignored: `id` in 2 row(s)." in report
    assert "<|vision_start|> in 2 row(s)" in report
    assert "An epoch of the mix has 3 sample(s)." in report
    main(["data", str(path), "--model", model, "--allowed-special-tokens", "<|vision_start|>"])
    assert "[[<|vision_start|>Here.<|im_end|>]]" in capsys.readouterr().out


def test_both_sides_of_a_pair_are_shown(folder, model, capsys):
    path = write(folder / "x.jsonl", [{"prompt": "2+2?", "chosen": "4", "rejected": "5"}])
    assert main(["data", str(path), "--model", model, "--dpo"]) == 0
    assert re.findall(r"\[\[(\d)<", capsys.readouterr().out) == ["4", "5"]


def test_every_bad_row_is_listed(folder, model, capsys):
    video = bytearray(write_video(folder / "v.mp4", codec="libx264").read_bytes())
    damaged = video.index(b"moov") - 300
    video[damaged : damaged + 290] = b"\xff" * 290  # late frames: only decoding finds this
    (folder / "v.mp4").write_bytes(video)
    path = write(folder / "x.jsonl", [*ROWS, *["{"] * 50, chat("?", "!", video="v.mp4")])
    command = ["data", str(path), "--model", model, "--json"]
    assert main(command) == 1
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 2
    assert all(f"x.jsonl, row {row}: bad JSON" in err for row in range(3, 53))
    assert "row 53: video 'v.mp4' is broken" in err
    assert main([*command, "--skip-bad-rows"]) == 0


def test_a_folder_with_no_processor(folder, capsys):
    assert main(["data", str(write(folder / "x.jsonl", ROWS)), "--model", str(folder)]) == 1
    assert "cannot be loaded" in capsys.readouterr().err


def test_a_recipe_and_its_overrides_give_what_the_flags_do(folder, model, capsys):
    def printed(*arguments):
        assert main(["data", *map(str, arguments), "--json"]) == 0
        return capsys.readouterr().out

    train, held_out = write(folder / "x.jsonl", ROWS), write(folder / "y.jsonl", ROWS[:1])
    data = {"train": str(train), "eval": str(held_out), "max_pixels": 256}
    recipe = write(folder / "job.yaml", [{"model": model, "data": data, "training": {"max_steps": 3}}])
    small = printed(train, held_out, "--model", model, "--max-pixels", 256)
    assert printed(recipe) == small
    assert (
        small != printed(recipe, "--max-pixels", 512) == printed(train, held_out, "--model", model, "--max-pixels", 512)
    )
    assert printed(recipe, held_out) == printed(
        "--data", held_out, "--data", held_out, "--model", model, "--max-pixels", 256
    )
