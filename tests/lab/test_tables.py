import gzip
import math
import tracemalloc

import pytest

from worker.errors import UserError
from worker.lab.tables import read_table

CLEAN = "arm,reward,view_count\ncafé,0.5,1200\nb,1,7\n"


@pytest.fixture
def read(tmp_path):
    def read(content, columns=("arm", "reward", "view_count"), **more):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_table(path, columns, **more))

    return read


def values(chunk):
    return chunk.names("arm"), list(chunk.numbers("reward")), list(chunk.counts("view_count"))


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
        *(CLEAN.replace("\n", end) for end in ["\r\n", "\r", "\n\n", "\n,,\n", ",\n"]),
        *(CLEAN.replace(",", delimiter) for delimiter in ["\t", ";", "|", ", ", " ,"]),
        *(title + CLEAN for title in ["Report, by arm\n\n", "Report,,\n", "sep=,\n", '"A\ntitle"\n']),
        CLEAN.replace("arm,reward,view_count", "ARM, Reward ,View Count"),
        CLEAN.replace("\nb", "\narm,reward,view_count\nb").rstrip(),
        CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
        "arm;reward;view_count\ncafé;0,5;1.200\nb;1,0;7\n",
        'arm,reward,view_count\n"café",50%,"1,200"\nb,TRUE,7.0\n',
        'note,view_count,reward,arm\n"two\nlines",1 200,5e-1,café\n,7,1,b\n',
    ],
)
def test_ordinary_forms_read_as_the_clean_one(read, content):
    (chunk,) = read(content)
    assert values(chunk) == (["café", "b"], [0.5, 1], [1200, 7])


@pytest.mark.parametrize("content", ["My ads, May;;\n;1;2\n7;0;1\n", "Title\n\n1,2\n0,1\n"])
def test_without_names_asked_for_every_named_column_is_given(read, content):
    (chunk,) = read(content, None)
    assert {column: list(chunk.numbers(column)) for column in chunk.columns} == {"1": [0], "2": [1]}


def test_optional_columns_and_cells_may_be_missing(read):
    (chunk,) = read("arm,p\na,\nb,NULL\nc\nd,1\n", ["arm"], optional=["p", "group"])
    assert chunk.columns == ["arm", "p"]
    assert chunk.numbers("p", missing=math.nan) == pytest.approx([math.nan] * 3 + [1], nan_ok=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("arm,reward,view_count\n\n", "no rows"),
        pytest.param(gzip.compress(str([*range(999)]).encode(), mtime=0), "not a text file", id="gzip"),
        (CLEAN.replace("reward", "click"), "line 1: no column 'reward' among 'arm', 'click'"),
        (CLEAN.replace("view_count", "reward"), "two columns are named 'reward'"),
        ("0,1\n1,1\n", "no header"),
        ("Title\n" + CLEAN + "\nc,high,1\n", "line 6, column 'reward': 'high' is not a finite number"),
        (CLEAN + "c,1e999,1\n", "'1e999' is not a finite number"),
        (CLEAN + "c,NaN,1\n", "'NaN' gives no number"),
        (CLEAN + 'c,"1,234",1\n', "Write 1234 or 1.234"),
        (CLEAN + "c,0,5,1\n", "line 4: 4 cells under a header of 3"),
        (CLEAN + "c,1,2.5\n", "must be a whole number"),
        (CLEAN + ",1,2\n", "line 4, column 'arm': '' is empty"),
        ('arm,reward,view_count,note\na,1,1,"open\nb,1,1,x\n', "close every quote"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(read, content, message):
    with pytest.raises(UserError, match=message):
        list(map(values, read(content)))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"absent\.csv: No such file"):
        next(read_table(tmp_path / "absent.csv"))


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(rows):
        path = tmp_path / "long.csv"
        path.write_text("arm,reward\n" + "blue,1\n" * rows)
        tracemalloc.start()
        try:
            assert sum(chunk.numbers("reward").sum() for chunk in read_table(path)) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(60_000) * 1.3 > peak(150_000)
