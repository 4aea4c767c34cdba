"""The check is kept on disk, and the fingerprint tells a run whether its data is the same."""

import os
import shutil
from unittest import mock

import datasets
import pytest
import torch.distributed as dist

from sp_train.data import check, fingerprint
from tests.data.helpers import assert_same, chat, picture, prepare, write
from tests.support.processors import tiny_processor

ROWS = [chat("<image>?", "1", image="a.png", id=1), chat("?", "2", image="late.png"), chat("?", "3")]


def checks(source, processor="qwen2_5_vl", **options):
    """Whether any row is looked at, and the data."""
    with mock.patch.object(check, "check_row", wraps=check.check_row) as check_row:
        data = prepare(source, processor, **{"skip_bad_rows": True, "pack": 512, **options})
    return check_row.called, data


def test_a_second_start_checks_nothing_and_gets_the_same(folder, caplog):
    path = write(folder / "x.jsonl", ROWS)
    (checked, first), (again, second) = checks(path), checks(path)
    assert checked and not again
    assert (first.summary, first.fingerprint) == (second.summary, second.fingerprint)
    assert_same(first.collator(list(first.dataset)), second.collator(list(second.dataset)))
    assert caplog.text.count("`id` in 1 row(s)") == 2


def test_any_change_is_checked_again(folder):
    path = write(folder / "x.jsonl", ROWS)
    other_template, other_size = tiny_processor("qwen2_5_vl"), tiny_processor("qwen2_5_vl")
    other_template.chat_template += " "
    other_size.image_processor.size = {"shortest_edge": 64, "longest_edge": 256}
    assert checks(path)[0]
    assert checks(path, max_length=500)[0] and checks(path, other_template)[0] and checks(path, other_size)[0]
    assert not checks(path)[0]

    picture(8, 8).save(folder / "a.png")
    assert checks(path)[0]
    picture().save(folder / "late.png")
    assert checks(path)[1].summary.bad == 0
    before = path.stat()
    os.utime(write(path, ROWS[::-1]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert checks(path)[0]


def test_a_cache_that_is_damaged_or_cannot_be_written_stops_nothing(folder, monkeypatch, caplog):
    path = write(folder / "x.jsonl", ROWS)
    expected = checks(path)[1].summary
    (entry,) = (folder.parent / "cache" / "sp_train" / "checks").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"a.png", b"b.png"))
    checked, data = checks(path)
    assert checked and data.summary == expected
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "a.png" / "cache")
    assert checks(path)[1].summary == expected
    assert "Set HF_DATASETS_CACHE" in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_the_fingerprint_is_of_the_contents_alone(folder, monkeypatch, streaming):
    def of(source, **options):
        return checks(source, streaming=streaming, **options)[1].fingerprint

    monkeypatch.setattr(fingerprint, "_REMEMBERED_FROM_BYTES", 0)  # as for large files
    write(folder / "x.jsonl", ROWS)
    first = of(folder)
    copy = shutil.copytree(folder, folder.parent / "copy", copy_function=shutil.copy)
    assert of(copy, pack=None) == of(copy / "x.jsonl") == first
    write(folder / "x.jsonl", ROWS[::-1])
    assert of(folder) != first
    picture(seed=9).save(copy / "a.png")
    assert (of(copy) == first) == streaming


def test_fingerprints_notice_the_template_and_the_middle_of_a_media_file(folder):
    def changed():
        now = prepare(path, tiny_processor("qwen2_5_vl"), chat_template=str(template)).fingerprints
        names = {name for name in now if now[name] != seen.get(name)}
        seen.update(now)
        return names

    path, template, seen = write(folder / "x.jsonl", [chat("?", "!", image="c.bmp")]), folder / "t.jinja", {}
    template.write_text(tiny_processor("qwen2_5_vl").chat_template)
    picture(256, 256).save(folder / "c.bmp")
    assert changed() and not changed()
    with open(folder / "c.bmp", "r+b") as file:
        file.seek(100_000)
        file.write(bytes(8))
    assert changed() == {"media contents"}
    template.write_text("Be brief." + template.read_text())
    assert changed() == {"chat template"}


def test_the_fingerprint_in_older_runs_still_matches(folder):
    picture(256, 256).save(folder / "c.bmp")
    data = prepare(write(folder / "x.jsonl", [chat("?", "!", image="c.bmp")]), "qwen2_5_vl")
    assert data.fingerprint == "ed9ce31ad66e14c24312d0cc311ce7a3f23fe13e4a4cc0f253d0a4448bc63c0e"  # commit 902f3fa's


def _checks_on_rank(path):
    with mock.patch.object(datasets.config, "HF_DATASETS_CACHE", path.parent / f"cache-{dist.get_rank()}"):
        starts = [checks(path) for _ in range(2)]
    return [(checked, data.fingerprint, data.dataset.lengths.tolist()) for checked, data in starts]


def test_ranks_need_not_share_the_cache(folder, ranks):
    path = write(folder / "x.jsonl", ROWS)
    alone = checks(path)[1]
    expected = [(checked, alone.fingerprint, alone.dataset.lengths.tolist()) for checked in (True, False)]
    assert ranks(2, _checks_on_rank, path) == [expected] * 2
