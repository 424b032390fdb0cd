"""Files as people, Windows and spreadsheets save them."""

import csv
import io

import pytest

from inferstream.client import InvalidInput
from inferstream.schemas.units import Size
from inferstream.tools.send.entries import Reading
from inferstream.tools.send.files import list_files, read_file

ROWS = [{"": [1234.5, 30]}, {"": [-20.75, 12000]}]
TEXTS = ['Where is it, "José"?', "Café; closed"]
TEXT_TABLE = 'id,text\n1,"Where is it, ""José""?"\n2,Café; closed\n'


@pytest.fixture
def read(tmp_path):
    def read(name, content, takes="numbers", limit=Size(1000), **how):  # noqa: B008
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        read.notes = []
        read.entries = list(read_file(tmp_path / name, Reading(takes=takes, limit=limit, **how), read.notes.append))
        return [str(e.input) if isinstance(e.input, InvalidInput) else e.input for e in read.entries]

    return read


@pytest.mark.parametrize(
    "content",
    [
        "amount,age\n1234.5,30\n-20.75,12000",
        "1234.5,30\r\n-20.75,12000\r\n",
        "amount\tage\r1234.5\t30\r-20.75\t12000\r",
        "amount;age\n1.234,5;30\n-20,75;12.000\n",
        "1234,5;30\n-20,75;12\u202f000\n",
        'amount,age\n"$1,234.50",30\n(20.75),"12,000"\n',
        "sep=|\namount|age\n 1234.5 | 30\n\u221220.75|1.2E+04\n",
        "\ufeffPayments,,\nExported today,,\n,,\namount,age,\n1234.5,30,\n,,\n-20.75,12000,\n\n\x1a",
        ",0,1\n0,1234.5,30\n1,-20.75,12000\n",
        "0,1\n1234.5,30.0\n-20.75,12000.0\n",
        "ID,amount,age\na,1234.5,30\n\ufeffID,amount,age\nb,20.75-,12000\nTotal,1213.75,12030\n",
    ],
)
def test_tables_of_numbers(read, content):
    assert read("rows.CSV", content) == ROWS


def test_numbered_columns_are_a_header_above_mixed_types(read):
    assert read("a.csv", "0,1,2,3\n1200.5,3,0,1\n") == [{"": [1200.5, 3, 0, 1]}]


@pytest.mark.parametrize(
    "content",
    [
        'text\n"Late, again"\nCafé; closed\nA | B\n',
        'Survey\n\nText\nLate, again\n"Café; closed"\nA | B\n',
        'text,\n"Late, again",\nCafé; closed,\nA | B,\n',
    ],
)
def test_a_lone_column_of_text_is_not_split(read, content):
    assert read("a.csv", content, "text") == ["Late, again", "Café; closed", "A | B"]


def test_a_title_is_not_taken_for_a_lone_column(read):
    assert all("2 cells" in error for error in read("a.csv", "Text\nno,body\n1,late\n", "text"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    files = {
        "a.csv": TEXT_TABLE,
        "a.txt": "\n\n".join(TEXTS) + " \n",
        "a.jsonl": '"Where is it, \\"José\\"?"\n\n"Café; closed"\n',
        "a.json": '["Where is it, \\"José\\"?",\n"Café; closed"]',
    }
    for name, content in files.items():
        assert read(name, content.replace("\n", "\r\n").encode(encoding), "text") == TEXTS
        assert bool(read.notes) == (encoding == "cp1252")


def test_the_start_of_a_long_file_does_not_mislead(read):
    assert read("a.txt", ("a" * 900 + "\n") * 20_000 + "é", "text")[-1] == "é"
    assert set(read("a.txt", "a\n" + ("語" * 300 + "\n") * 2000, "text")) == {"a", "語" * 300}
    assert read("a.txt", (b"a" * 900 + b"\n") * 2000 + b"\xe9", "text")[-1] == "é"
    assert "line 20001 is not text" in read("a.txt", (b"a" * 900 + b"\n") * 20_000 + b"\xe9", "text")[-1]
    assert read("a.txt", "Привет".encode("cp1251"), "text", encoding="cp1251") == ["Привет"]


def test_columns_and_ids(read):
    table = "Report\nTxn,Age Days,note,amount\nt1,30,x,1234.5\nt2,12000,,-20.75\n"
    assert read("a.csv", table, columns=("amount,age_days",), id_column="txn") == ROWS
    assert [entry.id for entry in read.entries] == ["t1", "t2"]
    assert read("a.csv", table, columns=("a=amount", "b=age days"))[0] == {"a": [1234.5], "b": [30]}
    assert read.entries[1].id.endswith("a.csv:4")
    assert read("a.csv", 'q,a\n"two\nlines",x\n', "text", columns=("text=q", "text_pair=a")) == [
        {"text": "two\nlines", "text_pair": "x"}
    ]
    assert read("a.csv", "Text\nhello\nworld\n", "text") == ["hello", "world"]
    assert read("a.csv", "a\n9007199254740993\nTRUE\n") == [{"": [2**53 + 1]}, {"": [1]}]


@pytest.mark.parametrize(
    "content",
    ['{"x": [1]}\n{"x": [2]}', '[{"x": [1]}, {"x": [2]}]', '[\n {"x": [1]},\n {"x": [2]}\n]', '{\n"x": [1]}{"x": [2]}'],
)
def test_json_whichever_its_suffix(read, content):
    assert read("a.json", content) == read("a.jsonl", content) == [{"x": [1]}, {"x": [2]}]


@pytest.mark.parametrize(
    ("name", "content", "how", "expected"),
    [
        ("a.csv", "a;b\n1.234;2\n", {}, ["could be 1.234 or 1234"]),
        ("a.csv", 'a,b\n"1,234",2\n', {}, ["--decimal"]),
        ("a.csv", "a;b\n1.234;2\n", {"decimal": ","}, [{"": [1234, 2]}]),
        ("a.csv", "a,b\n1,n/a\n1,\n1,2,3\n1,2\n3,4", {}, ["'n/a'", "empty", "3 cells", {"": [1, 2]}, {"": [3, 4]}]),
        ("a.csv", "1,\n1,2\n3,4\n", {}, ["line 1: column 2", {"": [1, 2]}, {"": [3, 4]}]),
        ("a.csv", "a,b\n1,2\n", {"columns": ("bb",)}, ["nearest known one is 'b'"]),
        ("a.csv", "a,A\n1,2\n", {"columns": ("a",)}, ["several columns"]),
        ("a.csv", "title,body\na,b\n", {"takes": "text"}, ["'title', 'body' with --column"]),
        ("a.csv", "id\n1\n", {"takes": "text"}, ["one of 'id' with"]),
        ("a.csv", 'text\nfine\n"open\nlost\n', {"takes": "text"}, ["fine", "line 3 has a stray or unclosed quote"]),
        ("a.jsonl", '[1]\n{"x":\n[2]', {}, [[1], "line 2", [2]]),
        ("a.jsonl", "[" * 100_000, {"limit": 10**6}, ["nested too deeply"]),
        ("a.json", '{\n"x": [1],\n}', {}, ["line 3"]),
        ("a.txt", "a" * 2000, {"takes": "text"}, ["longer than the limit"]),
        ("a.png", "a" * 2000, {"takes": "images"}, ["the limit is 1000"]),
        ("a.txt", "missing.jpg", {"takes": "images"}, ["missing.jpg: No such file"]),
        ("a.xlsx", "PK", {}, ["save it as CSV"]),
    ],
)
def test_what_is_wrong_or_in_doubt_is_named(read, name, content, how, expected):
    for got, wanted in zip(read(name, content, **how), expected, strict=True):
        assert wanted in got if isinstance(wanted, str) else got == wanted


def test_a_folder_gives_its_pictures_in_natural_order(tmp_path):
    for name in ["b/1.png", "img10.JPG", "img2.jpg", "Thumbs.db", "._img2.jpg", ".cache/3.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    notes = []
    files = list_files([tmp_path], Reading(takes="images", limit=1), notes.append)
    assert [str(file.relative_to(tmp_path)) for file in files] == ["b/1.png", "img2.jpg", "img10.JPG"]
    assert "skipped 1 of 4 files (.db)" in notes[0]


@pytest.mark.parametrize("layout", ["{id}\t{text}\n", "{text}\t{id}\r\n", "{id}\t{text}\tx\n"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Never again, he said', "fine", 'the screen is 5"', "last"],
        ['"Great" is too much', 'a 5" screen', "last"],
        ["first", '"Never closed', "last"],
        ['"One', '"two', 'three"', '"four'],
    ],
)
def test_quotes_between_tabs_may_be_part_of_the_text(read, layout, texts):
    rows = [layout.format(id=id, text=text) for id, text in [("id", "text"), *enumerate(texts)]]
    assert read("a.tsv", "".join(rows), "text") == texts
    assert [entry.id for entry in read.entries] == list(map(str, range(len(texts))))


def test_cells_between_tabs_may_also_be_quoted(read):
    texts = ['"Never" again', "two\nlines", "a\ttab", "def f():\n\treturn 1", "a\tb\nc"]
    csv.writer(file := io.StringIO(), "excel-tab").writerows([("id", "text"), *enumerate(texts)])
    assert read("a.tsv", file.getvalue(), "text") == texts
    assert read("a.tsv", '"id"\t"text"\n"1"\t"a\n2\tb"\n', "text") == ["a\n2\tb"]


@pytest.mark.parametrize("content", ['id,text\n1,"Never again\n2,fine\n3,is 5"\n', 'text\n"Never again\nfine\nis 5"\n'])
def test_a_quoted_cell_whose_lines_could_be_rows_is_pointed_out(read, content):
    assert len(read("a.csv", content, "text")) == 1
    assert "lines 2 to 4" in read.notes[0]
