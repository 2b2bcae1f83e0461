import codecs
import gzip
import json

import pytest

import dataprovider as dp
from dataprovider.sources.text.tables import RECORD_LIMIT
from tests.support import joined

LINES = ["one", "  twö ", "a\tb\x0cc", "\tlast"]
TEXT = "\nname\n" + "\n \t\n".join(LINES) + "\n  \n"


def test_files_as_people_save_them(tmp_path):
    saved = {
        "plain.txt": TEXT.encode(),
        "deep/er/windows.txt": codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        "unended.txt": TEXT.rstrip(" \n").encode(),
        "mac.txt": TEXT.replace("\n", "\r").encode(),
        "wide.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
        "wider.txt": TEXT.encode("utf-32"),
        "big-endian.txt": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        "members.txt.gz": gzip.compress(TEXT[:7].encode()) + gzip.compress(TEXT[7:].encode()),
        "empty.txt": b"",
    }
    (tmp_path / "deep/er").mkdir(parents=True)
    for name, data in saved.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "old").write_bytes(TEXT.encode("cp1252"))
    sources = [
        dp.TextSource(tmp_path / "**/*.txt*", header=True),
        dp.TextSource(tmp_path / "old", header=True, encoding="cp1252"),
    ]
    with dp.DataProvider(sources, batch_size=5, shuffle=False) as provider:
        assert joined(provider, "line").tolist() == 9 * LINES and len(provider.files) == 10
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 10


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_types_and_labels_hold_across_pieces_and_files(tmp_path, opener):
    rows = [
        {
            "n": n,
            "score": 1 if n < 29_000 else 0.5,
            "tags": ["x"] * (n % 3 if n > 20_000 else 0),
            "kind": "ab"[n > 15_000],
        }
        for n in range(30_000)
    ]
    for name, own in (("0", rows[:28_000]), ("1", rows[28_000:])):
        with opener(tmp_path / name, "wt") as file:
            file.writelines(json.dumps(row) + " " * 40 + "\n" for row in own)
    source = dp.TextSource(tmp_path / "*", lambda line: [json.loads(line)], label="kind")
    seen = []
    for batch in dp.DataProvider(source, batch_size=1000, shuffle_window="256KiB"):
        expected = [rows[n] for n in batch.n]
        assert (
            batch.score.tolist() == [row["score"] for row in expected]
            and batch.score.dtype == float
        )
        assert [list(tags[:n]) for tags, n in zip(batch.tags, batch.tags_length, strict=True)] == [
            row["tags"] for row in expected
        ]
        assert batch.class_index.tolist() == [row["kind"] == "b" for row in expected]
        seen += batch.n.tolist()
    assert sorted(seen) == list(range(30_000))


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (b"\xff", "cannot be decoded.*encoding="),
        (b"{oops", "(?s:cannot be parsed.*JSONDecodeError)"),
        (b'{"n": "text"}', "does not fit"),
        (b'{"m": 1}', "does not fit"),
        (b'{"n": null}', "does not fit"),
        (b" " * 9 + b"1" * RECORD_LIMIT, "longer than the limit of 4.0 MiB"),
        (b"1" * 3 * RECORD_LIMIT, "longer than the limit"),
    ],
    ids=lambda value: str(value[:12]),
)
def test_a_bad_line_is_named(tmp_path, bad, words):
    good = b'{"n": 1' + b" " * 1000 + b"}\n"
    (tmp_path / "a.jsonl").write_bytes(good * 1500 + b"\n" + bad + b"\n" + good)
    with pytest.raises(dp.DataError, match=rf"a\.jsonl, line 1,502.*{words}"):
        dp.DataProvider(
            dp.TextSource(tmp_path, lambda line: [json.loads(line)]), batch_size=1
        ).start()


def test_a_truncated_gzip_file_is_refused(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"line\n" * 1000)[:-12])
    with pytest.raises(dp.DataError, match=r"a\.txt\.gz cannot be read"):
        dp.DataProvider(dp.TextSource(tmp_path), batch_size=1).start()


def test_a_missing_key_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"score": 1}\n{"text": "b", "score": 2}\n')
    with pytest.raises(dp.DataError, match=r"members \['text'\]"):
        dp.DataProvider(
            dp.TextSource(tmp_path, lambda line: [json.loads(line)]), batch_size=1
        ).start()
