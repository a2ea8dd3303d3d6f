import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from config import Config, UserError
from helpers import read_documents, read_examples, write_jsonl
from plaintrain.inputs import fields, sources, text_files

TEXTS = ["Früh am Morgen.", "A line\u2028separator stays.", "川 and 🙂, with </s>."]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
TXT = "\n".join(TEXTS) + "\n"
ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=1, ensure_ascii=False) + "\n"


def table(rows, **dialect):
    csv.writer(file := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return file.getvalue()


CSV, TSV = (table([("id", "text"), *enumerate(TEXTS)], delimiter=mark) for mark in ",\t")


def parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def read(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_documents(sources.find(Config(), [name]).train, **options))


@pytest.mark.parametrize(
    ("name", "clean"),
    [("a.jsonl", JSONL), ("a.txt", TXT), ("a.jsonl", ARRAY), ("a b.CSV", CSV), ("a.tsv", TSV)],
    ids=["jsonl", "txt", "array", "csv", "tsv"],
)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\ufeff{text}".encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: f"\ufeff{text}".encode("utf-32-be"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.rstrip(),
        lambda text: "\n" + text.replace("\n", "\n \n\n"),
        lambda text: gzip.compress(text.encode()),
        lambda text: b"".join(
            pyarrow.compress(half.encode(), "zstd", asbytes=True) for half in (text[:9], text[9:])
        ),
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
    ],
    ids=[
        "plain",
        "bom",
        "16",
        "16-be",
        "32",
        "32-be",
        "crlf",
        "no-last-newline",
        "blank-lines",
        "gzip",
        "zstd-in-two-frames",
        "bz2",
        "xz",
    ],
)
def test_files_as_people_save_them_give_the_same_documents(name, clean, save):
    assert read(name, save(clean)) == TEXTS


def test_each_format_gives_the_same_documents():
    assert read("My Data.JSONL.GZ", gzip.compress(JSONL.encode())) == TEXTS
    assert read("lines.gz", gzip.compress(TXT.encode())) == TEXTS
    assert read("array.json", json.dumps([{"text": text} for text in TEXTS])) == TEXTS
    assert read("joined.jsonl", 2 * JSONL.encode("utf-8-sig")) == 2 * TEXTS
    assert read("a.parquet", parquet(text=TEXTS)) == TEXTS
    assert read("b.parquet", parquet(text=["x"] * 3, body=TEXTS), field="body") == TEXTS
    assert read("body.jsonl", JSONL.replace('"text"', '"body"'), field="body") == TEXTS


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_arrow_is_read_as_a_stream_or_as_a_file(writer):
    rows = pyarrow.table({"id": [1, 2, 3], "Text": TEXTS})
    with writer("a.arrow", rows.schema) as file:
        file.write_table(rows, 2)
    assert read("a.arrow") == TEXTS


def pairs(name, content, source="source", target="target"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    examples = read_examples([Path(name)], "pairs", source_field=source, target_field=target)
    return [list(example.value) for example in examples]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'ID,SOURCE, Target\n1,"a, b",c\n2,d,3.10\n'),
        ("a.csv", 'Source: a survey,,\n"Report\n,,\nid,source,target\n1,"a, b",c\n,\n2,d,3.10\n'),
        ("a.csv", "Survey, May\nsource;target\na, b;c\n\ufeffSource;Target\nd;3.10\n"),
        ("a.tsv", "source;target\na, b;c\nd;3.10\n"),
        ("a.txt", "source\ttarget\r\na, b\tc\r\nd\t3.10\r\n".encode("utf-16")),
        ("a.jsonl", '{"Source": "a, b", "target": "c"}\n{"source": "d", "target": 3.10}'),
    ],
    ids=["case", "titles", "joined", "semicolons", "unicode-text", "number"],
)
def test_headers_and_numbers_as_people_write_them_give_the_same_pairs(name, content):
    assert pairs(name, content) == [["a, b", "c"], ["d", "3.10"]]


def test_dots_lead_into_a_record():
    record = {"in": {"en": "one"}, "out": [{"text": 1}]}
    for name, content in (
        ("a.jsonl", json.dumps(record)),
        (
            "a.parquet",
            parquet(**{key: [value] for key, value in record.items()}),
        ),
    ):
        assert pairs(name, content, "in.en", "out.0.text") == [["one", "1"]]


def test_one_column_has_no_separator():
    assert read("a.csv", 'text\n"a; b"\nc, d\n') == ["a; b", "c, d"]


def test_quotes_that_may_or_may_not_join_lines_get_a_message():
    with pytest.raises(UserError, match=r'line 2: a quote \("\) opens here'):
        pairs("a.tsv", 'source\ttarget\n"Go.\tGeh.\nNow."\tJetzt.\n')


def test_long_cells_of_a_small_parquet_file_are_unpacked_a_few_at_a_time():
    cells = pyarrow.DictionaryArray.from_arrays([0] * 100, ["a" * 9_000_000])
    pyarrow.parquet.write_table(pyarrow.table({"text": cells}), "a.parquet", store_schema=False)
    next(documents := read_documents([Path("a.parquet")]))
    assert documents and pyarrow.total_allocated_bytes() < 200_000_000


def awkward_texts(rng, count, alphabet):
    return ["x".join("".join(rng.choice(list(alphabet), 3)) for _ in "ab") for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_any_pairs_come_back_from_a_table_as_they_were_written(seed):
    texts = awkward_texts(np.random.default_rng(seed), 8, 'a ,;\t"\n\\川\x85\u2028')
    rows = [["source", "target"], *(texts[n : n + 2] for n in range(0, 8, 2))]
    for name, mark in ("a.csv", ","), ("a.csv", ";"), ("a.csv", "\t"), ("a.tsv", "\t"):
        for quoting in csv.QUOTE_MINIMAL, csv.QUOTE_ALL:
            assert pairs(name, table(rows, delimiter=mark, quoting=quoting)) == rows[1:]
    assert pairs("excel.csv", "sep=;\n" + table(rows, delimiter=";")) == rows[1:]
    assert pairs("typed.csv", 'source, target\none, "two, three"\n') == [["one", "two, three"]]


@pytest.mark.parametrize(
    "source", ['"Hello," she said.', '"It never closes', 'A 5" nail', '"Hello."']
)
def test_quotes_in_a_tsv_that_was_joined_by_hand_stay_text(source):
    content = f"source\ttarget\n{source}\tone\nnext\ttwo\n"
    assert pairs("a.tsv", content) == [[source, "one"], ["next", "two"]]


@pytest.mark.parametrize("seed", range(10))
def test_any_unicode_in_json_is_read_wherever_the_blocks_end(seed, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK", 5 + 3 * seed)
    alphabet = '\0\x1c\x85\u2028\u2029\ufeff\r\n"\\]},🙂'
    texts = awkward_texts(np.random.default_rng(seed), 20, [*alphabet[1:], "\0 "])
    records = [{"text": text, "other": [1.5e-7, None, {"a": True}]} for text in texts]
    for escaped in True, False:
        lines = [json.dumps(record, ensure_ascii=escaped) for record in records]
        assert read("a.jsonl", "\n".join(lines)) == read("a.json", f"[{','.join(lines)}]") == texts


def test_tables_in_a_folder_are_read_if_there_is_nothing_else_and_else_named(capsys):
    Path("data").mkdir()
    for name in "a.csv", "~$a.csv", ".b.csv", ".DS_Store":
        Path("data", name).write_text(CSV, "utf-8")
    assert read("data") == TEXTS
    write_jsonl(Path("data/train.jsonl"), ["other"])
    assert read("data") == ["other"]
    assert "may be metadata: data/a.csv" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")]
)
def test_a_record_past_the_limit_is_refused_before_its_end_is_read(name, start, monkeypatch):
    monkeypatch.setattr(fields, "LONGEST_RECORD", 1000)
    monkeypatch.setattr(text_files, "_BLOCK", 100)
    with pytest.raises(UserError, match=rf"{name}, \w+ \d: .*limit of 1,000 characters"):
        read(name, start.encode() + b"a" * 100_000 + b"\xff")


def test_a_pair_has_a_lower_limit():
    with pytest.raises(UserError, match=r"line 2: .*limit of 10,000,000 characters"):
        pairs("a.tsv", "source\ttarget\n" + "a" * 10_000_001 + "\tb")


def test_the_user_chooses_what_a_document_is_in_a_text_file():
    assert read("a.txt", "one\ntwo\n\nthree\n") == ["one\ntwo", "three"]
    assert read("a.txt", txt_document="line") == ["one", "two", "three"]
    assert read("a.txt", txt_document="file") == ["one\ntwo\n\nthree"]


def test_a_huge_line_is_cut_between_words_and_nothing_is_lost():
    text = "seven letters " * 200_000
    parts = read("a.txt", text)
    assert len(parts) == 3 and " ".join(parts) == text.strip()
    assert [len(part) for part in read("b.txt", "川" * 2_500_000)] == [10**6, 10**6, 500_000]


def test_empty_records_are_counted_aloud(capsys):
    assert read("a.jsonl", '{"text": ""}\n{"text": null}\n{"text": NaN}\n{"text": "a"}') == ["a"]
    assert "skipped 3 records" in capsys.readouterr().out


def test_folders_and_globs_give_each_data_file_once_in_order():
    for name in ("b.jsonl", "a[1].jsonl", "sub/c.jsonl", "._a.jsonl", ".git/d.jsonl", "README.md"):
        write_jsonl(Path("my data") / name, [name])
    assert read("my data") == read("my data/**") == ["a[1].jsonl", "b.jsonl", "sub/c.jsonl"]
    assert read("my data/*.jsonl") == ["a[1].jsonl", "b.jsonl"]
    assert read("my data/a[1].jsonl") == ["a[1].jsonl"]
    assert len(sources.find(Config(), ["my data/b.jsonl", "my data", "./my data/sub"]).train) == 3


def test_links_are_followed_and_a_working_folder_may_look_like_a_glob(monkeypatch):
    write_jsonl(Path("try[1]/elsewhere/a.jsonl"), ["linked"])
    write_jsonl(Path("try[1]/data/b.jsonl"), ["own"])
    monkeypatch.chdir("try[1]")
    Path("data/link").symlink_to("../elsewhere")
    assert read("data") == ["own", "linked"] and read("data/*/*.jsonl") == ["linked"]


def test_any_url_of_fsspec_is_data():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("train/a.jsonl.gz", gzip.compress(JSONL.encode()))
        archive.writestr("test/a.jsonl", '{"text": "Not read."}')
    fsspec.filesystem("memory").pipe(f"/{Path.cwd().name}/a.csv", CSV.encode())
    urls = "zip://::a.zip", "zip://train/*.gz::a.zip", f"memory://{Path.cwd().name}"
    assert [read(url) for url in urls] == [TEXTS] * 3
    assert read(f"file://{write_jsonl(Path.cwd() / 'b.jsonl', TEXTS)}") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.txt", None, "found at missing.txt"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"body": "a", "id": 1}', r"line 1: there is no field 'text'.*'body', 'id'"),
        ("a.jsonl", '{"text": "a"}\n{"text": [7]}', "line 2: 'text' holds list"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "'text' may mean 'Text' or 'TEXT'"),
        ("a.jsonl", '{"text": {"en": "a"}}', "holds dict.*such as text.en"),
        ("a.jsonl.zst", pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)[:-9], "is damaged"),
        ("a.arrow", b"nothing of the kind", "a.arrow is damaged"),
        ("a.jsonl", '"just a string"', "line 1: a record must be an object"),
        ("a.jsonl", '{"text": ' + "[" * 10**5, "a.jsonl, line 1: not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": b}]', "a.json, line 2: not valid JSON.*record 2"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "a.json, line 2: not valid JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "the array ends, and more follows"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "a.csv, line 3: .*3 cells, and the first line 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "a.csv, line 2: not a valid row"),
        ("a.csv", "text,text\na,b\n", "line 1: two columns are called 'text'"),
        ("a.csv", "id,body\n1,a\n", r"line 2: there is no field 'text'.*'id', 'body'"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "a.csv, line 2: this is not UTF-8.*0xE9"),
        ("a.txt", "fine\ncafé\n".encode("latin-1"), "a.txt, line 2: this is not UTF-8.*0xE9"),
        ("a.jsonl", b'{"text": "a"}\n' * 80_000 + b'"\xe9"', "line 80001: .*not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "a.txt, line 1: this is not UTF-8"),
        ("a.txt.gz", gzip.compress(TXT.encode(), mtime=0)[:-12], "a.txt.gz is damaged"),
        ("a.parquet", parquet(body=TEXTS), r"there is no field 'text'.*'body'"),
        ("a.parquet", parquet(text=TEXTS)[:-20], "a.parquet is damaged"),
        ("a.pdf", "%PDF", "does not say what it holds"),
        ("unknown://a.jsonl", None, "unknown://a.jsonl does not open.*Protocol not known"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[:20] else "",
)
def test_a_bad_file_is_named_with_its_line_and_cause(name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)
