"""Finding files, and reading them as people save them."""

import csv
import datetime
import gzip
import io
import json
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.config.data import Source
from packtune.data.files import records
from packtune.data.files.find import find_files
from packtune.data.files.read import read_rows
from packtune.data.rows import INVALID, Pair, Text
from packtune.data.shapes.values import MAX_CHARACTERS, MAX_DEPTH
from packtune.errors import UserError

PAIRS = [Pair("Café, or tea?", 'Say "both";\nthen\twait'), Pair("Agent?", "007"), Pair("Na\u2028me?", "NA")]
RECORDS = [{"question": pair.prompt, "answer": pair.answer} for pair in PAIRS]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
JSONL = "\n".join(LINES) + "\n"


def read(file, data=None, **options):
    if data is not None:
        file.write_bytes(data.encode() if isinstance(data, str) else data)
    return list(read_rows(file, Source(str(file), **options)))


def contents(rows):
    assert [row.cause for row in rows if row.dropped] == []
    return [row.content for row in rows]


def lines(rows):
    return [row.location.line for row in rows]


def table(header=("question", "answer"), rows=PAIRS, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *(row[:2] for row in rows)])
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


SAVED = {
    "clean.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "cr.jsonl": JSONL.replace("\n", "\r"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n\n"),
    "no-final-newline.jsonl": JSONL.rstrip(),
    "concatenated.jsonl": "".join(f"\ufeff{line}\n" for line in LINES),
    "commas.jsonl": ",\n".join(LINES),
    "array.jsonl": json.dumps(RECORDS),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": JSONL.replace('", "', '",\n "'),
    "lines.json": JSONL,
    "array.json": "\ufeff\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "two-arrays.json": json.dumps(RECORDS[:1]) + json.dumps(RECORDS[1:]),
    "UPPER.JSONL": JSONL,
    "notepad.jsonl.txt": JSONL,
    "two-members.jsonl.gz": gzip.compress(JSONL[:30].encode()) + gzip.compress(JSONL[30:].encode()),
    "two-frames.jsonl.zst": zstd(JSONL[:30].encode()) + zstd(JSONL[30:].encode()),
    "array.JSON.GZ": gzip.compress(json.dumps(RECORDS).encode()),
    "clean.csv": table(),
    "excel.csv": "\ufeff" + table(delimiter=";").replace("\n", "\r\n").replace("\r\r", "\r"),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table(delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "title.csv": "Questions, final\n,\n" + table() + ",\n\n",
    "title-like-a-column.csv": "Text;\n" + table(delimiter=";"),
    "header-case.csv": table(header=("Question ", " ANSWER")),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "concatenated.csv": "\ufeff" + table(rows=PAIRS[:1]) + "\ufeff" + table(rows=PAIRS[1:]),
    "empty-columns.csv": table().replace("\r\n", ",,\r\n"),
    "table.csv.zst": zstd(table().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, name):
    assert contents(read(tmp_path / name, SAVED[name])) == PAIRS


texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff") | st.sampled_from('"\\\n,;[]{}'))


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=6), st.sampled_from(",;\t|"), st.booleans())
def test_any_text_comes_back_from_every_format(tmp_path_factory, pairs, delimiter, escaped):
    folder = tmp_path_factory.mktemp("any")
    pairs = [Pair(prompt + "?", answer) for prompt, answer in pairs]
    rows = [{"prompt": pair.prompt, "completion": pair.answer} for pair in pairs]
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    assert contents(read(folder / "a.parquet")) == pairs
    assert contents(read(folder / "a.csv", table(rows=pairs, delimiter=delimiter))) == pairs
    assert contents(read(folder / "a.json", json.dumps(rows, ensure_ascii=escaped, indent=1))) == pairs
    jsonl = "\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows)
    assert contents(read(folder / "a.jsonl", jsonl)) == pairs


@pytest.mark.parametrize("block", range(2, 40, 3))
def test_an_array_has_true_lines_wherever_its_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(records, "_BLOCK", block)
    rows = [{"text": "é😀" * n, "meta": [True, None, -1.5e-7] * n} for n in range(1, 9)]
    text = json.dumps(rows, indent=2)
    found = read(tmp_path / "a.json", text)
    assert contents(found) == [Text(row["text"]) for row in rows]
    assert lines(found) == [n for n, line in enumerate(text.split("\n"), 1) if line == "  {"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    rows = [{"text": "word " * 1000}] * 2000
    whole = {"a.json": json.dumps(rows), "a.jsonl": (json.dumps(rows[0]) + "\n") * 2000}
    (tmp_path / name).write_text(whole.get(name, "text\n" + (rows[0]["text"] + "\n") * 2000))
    tracemalloc.start()
    count = sum(not row.dropped for row in read_rows(tmp_path / name, Source(name)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < (tmp_path / name).stat().st_size / 5


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (b'{"question": "a", "answer": "b', "not valid JSON"),
        (b"{'question': 'a'}", "not valid JSON"),
        (b'{"question": "a", "answer": "b", "answer": "c"}', "'answer' is given twice"),
        (b'{"question": "caf\xe9", "answer": "b"}', "UTF-8"),
        (b'{"question": "a", "answer": "\\ud83d"}', "UTF-8"),
        (b'{"question": "a", "answer": NaN}', "the answer has no value"),
        (b"[1, 2]", "should be an object"),
        (b'{"text": "a", "x": ' + b"[" * MAX_DEPTH + b"]" * MAX_DEPTH + b"}", "nested"),
        (b'{"text": ' + b"[" * 100_000, "nested"),
    ],
    ids=range(9),
)
def test_a_broken_line_is_one_bad_row_with_its_place(tmp_path, broken, cause):
    file = tmp_path / "a.jsonl"
    first, bad, last = read(file, f"{LINES[0]}\n\n".encode() + broken + f"\n{LINES[1]}".encode())
    assert (bad.dropped, str(bad.location)) == (INVALID, f"{file}:3")
    assert cause in bad.cause
    assert bad.cause.encode()  # printable, whatever the bytes were
    assert contents([first, last]) == PAIRS[:2]


def test_nesting_up_to_the_limit_is_read(tmp_path):
    deep = "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1)
    assert contents(read(tmp_path / "a.jsonl", f'{{"text": "[[[", "x": {deep}}}')) == [Text("[[[")]


def test_a_row_over_the_size_limit_is_refused(tmp_path):
    huge = "a" * (MAX_CHARACTERS + 1)
    for name, text in [("a.jsonl", f'{{"text": "{huge}"}}\n{{"text": "b"}}'), ("a.csv", f"text\n{huge}\nb")]:
        bad, good = read(tmp_path / name, text)
        assert "32,000,000 characters" in bad.cause
        assert (good.content, good.location.line) == (Text("b"), bad.location.line + 1)
    with pytest.raises(UserError, match=r"a.json:2: .*32,000,000 characters"):
        read(tmp_path / "a.json", f'[\n{{"text": "{huge}')


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text":\n b},\n{"text": "c"}]', "a.json:4: .*not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n', "a.json:3: .*ends too soon"),
        ("a.json", "[" * 100_000, "a.json:1: .*nested"),
        ("a.jsonl", JSONL.encode("utf-16"), "Save it as UTF-8"),
        ("a.csv", table().encode("utf-16-le"), "Save it as UTF-8"),
        ("a.txt", "日本語".encode("utf-16"), "Save it as UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot be read"),
        ("a.jsonl.zst", zstd(JSONL.encode())[:-12], "cannot be read"),
        ("a.jsonl.gz", JSONL, "cannot be read"),
        ("a.parquet", JSONL, "cannot be read"),
        ("a.xlsx", "PK", "packtune reads .jsonl"),
        ("a.csv", "Title\nfoo;bar\n1;2\n", r"\['foo', 'bar'\] match no known shape.*columns: "),
        ("a.csv", "Who?,Me\nquestion,answer\nWhy?,So\n", "header row above its data"),
        ("a.csv", "question,answer,answer\na,b,c\n", "two columns are named 'answer'"),
        ("a.csv", 'question,answer\na,b\nc,"d\ne,f\ng,h\n', "a.csv:3: a quote"),
    ],
    ids=range(15),
)
def test_a_fault_of_the_whole_file_names_its_cause(tmp_path, name, data, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, data)


@pytest.mark.parametrize("broken", ["Well, why?,So,", "Well, why?,So", "Why?", '"Why" not?,So,'])
def test_a_table_row_that_does_not_fit_the_header_is_bad(tmp_path, broken):
    rows = read(tmp_path / "a.csv", f'Title\nquestion,answer,\n"a\nb",c,\n{broken}\nd,e\n')
    assert lines(rows) == [3, 5, 6]
    assert [row.content for row in rows] == [Pair("a\nb", "c"), None, Pair("d", "e")]
    assert "put quotes around" in rows[1].cause


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_without_a_header_is_mapped_by_number(tmp_path, delimiter):
    pairs = [Pair("Ann has 2 cats, 1 dog, and 3 hens. Pets?", "6"), *PAIRS]
    file, numbers = tmp_path / "a.csv", {"prompt": "1", "completion": 2}
    with pytest.raises(UserError, match=r"2 cats, 1 dog.*'6'.*no header.*prompt: 1, completion: 2"):
        read(file, table(pairs[0][:2], PAIRS, delimiter=delimiter))
    rows = read(file, columns=numbers)
    assert (contents(rows), rows[0].location.line) == (pairs, 1)
    with pytest.raises(UserError, match="columns 1 to 2"):
        read(file, columns={"prompt": 0, "completion": 1})
    # A known header is never data, and pandas' own numbers are names.
    assert contents(read(file, table(delimiter=delimiter), columns=numbers)) == PAIRS
    assert contents(read(file, table("01", delimiter=delimiter), columns={"prompt": 0, "answer": 1})) == PAIRS


def test_an_unclear_delimiter_is_not_guessed(tmp_path):
    with pytest.raises(UserError, match="could be cut at ',' or at ';'"):
        read(tmp_path / "a.csv", "Half of 7;3,5\nHalf of 5;2,5", columns={"prompt": 1, "completion": 2})


@pytest.mark.parametrize("kind", [pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_parquet_text_may_be_of_any_type_and_beside_any_other(tmp_path, kind):
    others = {
        "a.b": pa.array([[("k", "v")]], pa.map_(pa.string(), pa.string())),
        "json": pa.array(['{"a": 1}'], pa.json_()),
        "bytes": [b"a"],
        "lists": pa.array([["a"]], pa.large_list(pa.string())),
        "none": pa.array([None], pa.string()),
    }
    pq.write_table(pa.table({"text": pa.array(["Hi"], kind), **others}), tmp_path / "a.parquet")
    assert contents(read(tmp_path / "a.parquet")) == [Text("Hi")]


def test_a_cell_of_json_stays_text_unless_it_holds_messages(tmp_path):
    pairs = [
        Pair("Who?", text) for text in ('{"role": "user", "name": "Ann"}', '[{"type": "function"}]', "[")
    ]
    assert contents(read(tmp_path / "a.csv", table(rows=pairs))) == pairs


def test_a_row_carries_its_columns_and_its_template_options(tmp_path):
    record = {**RECORDS[1], "score": 3, "chat_template_kwargs": {"enable_thinking": True}}
    options = {"enable_thinking": False, "effort": "low"}
    own, plain = read(tmp_path / "a.jsonl", f"{json.dumps(record)}\n{LINES[1]}", chat_template_kwargs=options)
    assert (own.columns, own.content.options) == (record, options | {"enable_thinking": True})
    assert plain.content.options == options


def test_a_lone_column_keeps_its_commas_and_long_cells(tmp_path):
    long = "x" * 200_000
    rows = read(tmp_path / "a.csv", f'text\none, two; three\n"four\nfive"\n{long}\n')
    assert contents(rows) == [Text("one, two; three"), Text("four\nfive"), Text(long)]


@pytest.mark.parametrize(
    "number", ["42", "0", "-1", "1.50", "0.0", "1e5", "123456789012345678901234", "true"]
)
def test_an_answer_that_is_a_number_is_its_text(tmp_path, number):
    row = f'{{"question": "n?", "answer": {number}, "score": NaN}}'
    for name, text in [("a.jsonl", row), ("a.json", f"[{row}]"), ("a.csv", f"question,answer\nn?,{number}")]:
        assert contents(read(tmp_path / name, text)) == [Pair("n?", number)]


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (7, pa.int64(), "7"),
        (0.1, pa.float32(), "0.1"),
        (Decimal("1.50"), pa.decimal128(5, 2), "1.50"),
        (datetime.date(2024, 1, 2), pa.date32(), "2024-01-02"),
    ],
)
def test_parquet_values_are_their_text(tmp_path, value, kind, text):
    columns = {"question": ["n?"], "answer": pa.array([value], kind), "at": pa.array([1], pa.timestamp("ns"))}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert contents(read(tmp_path / "a.parquet")) == [Pair("n?", text)]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [call]}]


def test_rows_keep_their_own_keys_and_types(tmp_path):
    chats = [calling(a) for a in ({"x": 1}, {"x": 1.5, "y": None}, {"x": "2024-01-02"}, {"x": [2**70, "a"]})]
    rows = read(tmp_path / "a.jsonl", "\n".join(json.dumps({"messages": chat}) for chat in chats))
    assert repr([chat.messages for chat in contents(rows)]) == repr(chats)


def test_parquet_rows_do_not_gain_each_others_keys(tmp_path):
    chats = [calling({"city": "Oslo"}), calling({"days": 2})] * 200
    pq.write_table(pa.table({"messages": chats}), tmp_path / "a.parquet", row_group_size=150)
    rows = read(tmp_path / "a.parquet")
    assert [chat.messages for chat in contents(rows)] == chats
    assert lines(rows) == list(range(1, 401))


def test_a_mapped_column_may_be_missing_from_some_rows_but_not_from_all(tmp_path):
    text = '{"Q": "a", "A": "b"}\n{"Q": "c", "A": "d", "rules": "e"}'
    rows = read(tmp_path / "a.jsonl", text, columns={"prompt": "q", "answer": "A", "system": "rules"})
    assert contents(rows) == [Pair("a", "b"), Pair("c", "d", "e")]
    with pytest.raises(UserError, match=r"no column 'rulez', only \['A', 'Q', 'rules'\]"):
        read(tmp_path / "a.jsonl", columns={"prompt": "Q", "answer": "A", "system": "rulez"})
    with pytest.raises(UserError, match="unknown name 'Q'"):
        read(tmp_path / "a.jsonl", columns={"Q": "prompt"})
    rows = read(tmp_path / "a.csv", "Title\nQ;A\na;b", columns={"prompt": "Q", "completion": "A"})
    assert contents(rows) == [Pair("a", "b")]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("file", {1: "\n  one\ntwo\n \n\nthree\n"}),
        ("line", {2: "  one", 3: "two", 6: "three"}),
        ("paragraph", {2: "  one\ntwo", 6: "three"}),
    ],
)
def test_plain_text_is_cut_as_the_source_says(tmp_path, split, expected):
    rows = read(tmp_path / "a.txt", "\ufeff\r\n  one\r\ntwo\r\n \r\n\r\nthree\r\n", split_text=split)
    assert {row.location.line: row.content.text for row in rows} == expected


def test_plain_text_over_the_size_limit_goes_on_as_another_document(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_CHARACTERS", 10)
    rows = read(tmp_path / "a.txt", "one\ntwo\nthree\n" + "x" * 12)
    assert [text for (text,) in contents(rows)] == ["one\ntwo\n", "three\n", "x" * 10, "xx"]
    assert lines(rows) == [1, 3, 4, 4]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_an_empty_file_has_no_rows(tmp_path, name):
    assert read(tmp_path / name, "") == read(tmp_path / name, "\ufeff\n\n") == []


def test_reading_text_formats_imports_nothing_heavy(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(JSONL.encode()))
    script = (
        "import sys; from packtune.data.files.read import *; from packtune.data.files.find import *;"
        "(file,) = find_files(sys.argv[1]); rows = list(read_rows(file, Source('')));"
        "print(len(rows), {'torch', 'pyarrow', 'huggingface_hub'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "3 set()\n"


def make(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(JSONL)


def found(path, folder):
    return [file.relative_to(folder).as_posix() for file in find_files(str(path))]


def test_folders_and_globs_give_the_data_and_nothing_else(tmp_path):
    folder = tmp_path / ".cache" / "set [v1]"
    data = ["a[1].jsonl", "b.CSV", "license_plates.txt", "more/c.jsonl.gz"]
    make(folder, [*data, "README.md", "readme.txt", "LICENSE", "LICENSE.txt", "licenses/mit.txt", "make.py"])
    make(folder, [".a.jsonl", ".git/x.json", "index-cache/x/y.json", "dataset_info.json", "~$b.csv"])
    for pattern in ("", "*", "**", "**/*"):
        assert found(folder / pattern, folder) == data
    assert found(folder / "**/*.json*", folder) == ["a[1].jsonl", "more/c.jsonl.gz"]
    assert found(folder / "a[1].jsonl", folder) == ["a[1].jsonl"]
    assert found(folder / "README.md", folder) == ["README.md"]


def test_linked_folders_are_read_once(tmp_path):
    make(tmp_path, ["data/a.jsonl", "elsewhere/b.jsonl"])
    for link in ("x", "y"):
        (tmp_path / "data" / link).symlink_to(tmp_path / "elsewhere")
    assert found(tmp_path / "data", tmp_path) == ["data/a.jsonl", "data/x/b.jsonl"]


def test_unreadable_data_in_a_folder_is_not_passed_over(tmp_path):
    make(tmp_path, ["a.jsonl", "b.jsonl.xz"])
    with pytest.raises(UserError, match=r"b.jsonl.xz: packtune reads"):
        [read(file) for file in find_files(str(tmp_path))]


def test_a_folder_does_not_mix_its_test_set_into_training(tmp_path):
    make(tmp_path, ["test/0.jsonl", "train/0.jsonl"])
    with pytest.raises(UserError, match="more than one split"):
        find_files(str(tmp_path))
    assert found(tmp_path / "**/*train*", tmp_path) == ["train/0.jsonl"]
    assert len(found(tmp_path / "**", tmp_path)) == 2


@pytest.mark.parametrize("path", ["data/trian.jsonl", "owner/name", "*.jsonl", ""])
def test_a_mistyped_path_is_no_such_file(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="No such file"):
        find_files(path)


def test_a_folder_without_data_says_so(tmp_path):
    make(tmp_path, ["README.md"])
    with pytest.raises(UserError, match="holds no data files"):
        find_files(str(tmp_path))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the download that picks files with the hub library's own filter."""
    files = ["README.md", "all.jsonl", "main/test-0.jsonl", "main/train-0.jsonl", "main/train-1.jsonl"]

    def snapshot_download(repo, repo_type, revision, allow_patterns):
        if (repo, repo_type) != ("me/set", "dataset"):
            raise huggingface_hub.errors.LocalEntryNotFoundError(repo)
        folder = tmp_path / (revision or "latest")
        make(folder, huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns))
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return tmp_path


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/all.jsonl", ["latest/all.jsonl"]),
        ("/**/all*", ["latest/all.jsonl"]),
        ("@v2/main/train-*", ["v2/main/train-0.jsonl", "v2/main/train-1.jsonl"]),
        ("@refs/pr/3/*/test*", ["refs/pr/3/main/test-0.jsonl"]),
    ],
)
def test_a_hub_path_fetches_only_what_it_names(hub, path, expected):
    assert found(f"hf://datasets/me/set{path}", hub) == expected
    assert len(list(hub.rglob("*.*"))) == len(expected)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("hf://datasets/me/set", "more than one split"),
        ("hf://datasets/me/set/main/", "more than one split"),
        ("hf://datasets/me/set/none.jsonl", "No such file"),
        ("hf://datasets/me/other", "could not be fetched"),
        ("hf://me/set", "write hf://datasets/OWNER/NAME"),
    ],
)
def test_a_bad_hub_path_names_the_remedy(hub, path, message):
    with pytest.raises(UserError, match=message):
        find_files(path)
