"""From bytes to text, YAML values and Parquet cells, and the limits on each."""

import datetime
import decimal
import gzip

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from ipujax import data
from ipujax.data.graphs.formats.numbers import read_numbers
from ipujax.data.tables.table import read_table
from ipujax.reading import MAX_ROWS, DataError, decoding, dump_yaml, parse_yaml, read_text, read_yaml


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Dvořák čte", "cp1250"), ("crème brûlée", "cp1252"), ("чай", "cp1251"), ("お茶", "shift_jis")],
)
def test_a_code_page_is_named_and_never_guessed(text, encoding, tmp_path):
    (path := tmp_path / "edges.csv").write_text(f"source,target\ntea,{text}\n", encoding)
    with pytest.raises(DataError, match=r"line 2: byte 0x.. is not valid UTF-8.*set encoding"):
        data.read_graphs(path, task="link")
    assert set(data.read_graphs(path, task="link", encoding=encoding).ids) == {"tea", text}


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_overrules_the_encoding(saved_as, tmp_path):
    (path := tmp_path / "a.txt").write_text("čaj", saved_as)
    with decoding("cp1252"):
        assert read_text(path) == "čaj"


@pytest.mark.parametrize("name", ["windows", "rot13"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(ValueError, match="must name a text encoding"), decoding(name):
        pass


def test_a_setting_in_a_code_page_is_refused(tmp_path):
    (path := tmp_path / "run.yaml").write_text("# třída\nlabel_column: třída\n", "cp1250")
    with pytest.raises(DataError, match=r"line 2: .* save the file as UTF-8"):
        read_yaml(path)


@pytest.mark.parametrize("level", ["[{0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}]}}"])
def test_aliases_that_multiply_are_refused(level):
    lines = ["a0: &a0 {}", *(f"a{i + 1}: &a{i + 1} {level.format(f'*a{i}')}" for i in range(40))]
    assert parse_yaml("\n".join(lines[:2]), "few")["a1"] in ([{}, {}, {}], {})
    with pytest.raises(DataError, match="aliases expand"):
        parse_yaml("\n".join(lines), "many")


@pytest.mark.parametrize("text", ["&a [*a]", "[" * 600])
def test_endless_nesting_is_refused(text):
    with pytest.raises(DataError, match="not valid YAML"):
        parse_yaml(text, "deep")


@pytest.mark.parametrize("one_line", [False, True])
def test_written_yaml_reads_back(one_line):
    texts = ["1e3", "0100", "2024-01-02", "null", "čaj: #1", "a " * 80]
    values = {"z": texts, "again": texts, "rate": 1e-5, "a": {"on": True, "none": None}}
    text = dump_yaml(values, one_line=one_line)
    assert list(parse_yaml(text, "").items()) == list(values.items())
    assert "&" not in text and ("\n" not in text) == one_line


@pytest.mark.parametrize(("name", "row"), [("a.csv", b"1\n"), ("a.csv", b"1\r"), ("a.json", b"{}")])
def test_too_many_rows_are_refused_unparsed(name, row, tmp_path):
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(row * (MAX_ROWS + 1), 1))
    with pytest.raises(DataError, match=r"has 20,000,001 .*the limit is 20,000,000"):
        read_table(path)


def test_a_stream_of_numbers_stops_once_it_is_too_long(tmp_path):
    (path := tmp_path / "edge.csv.gz").write_bytes(gzip.compress(b"0,1\n" * 2**20, 1))
    with pytest.raises(DataError, match="has over 262,144 lines of numbers, but there are 3 edges"):
        read_numbers(path, np.int32, rows=3, of="edges")


def test_parquet_is_measured_as_it_would_be_unpacked(tmp_path):
    repeated = pyarrow.DictionaryArray.from_arrays(np.zeros(2**15, np.int8), ["x" * 2**14])
    for column, message in ((pyarrow.nulls(MAX_ROWS + 1), "20,000,001 rows"), (repeated, "unpacks to more")):
        parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
        with pytest.raises(DataError, match=message):
            read_table(tmp_path / "a.parquet")


def test_parquet_cells_are_those_of_the_same_csv(tmp_path):
    prices = [decimal.Decimal("1.250"), decimal.Decimal("3.000")]
    days = [datetime.date(2024, 1, 31), None]
    columns = {"price": prices, "day": days, "text": ["čaj".encode(), b""], "image": [b"", b"\xff"]}
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("price,day,text\n1.25,2024-01-31,čaj\n3,,\n", "utf-8")
    with pytest.warns(UserWarning, match="'image' is not read, since it holds bytes"):
        assert read_table(tmp_path / "a.parquet").columns == read_table(tmp_path / "a.csv").columns


def test_points_between_semicolons_may_mark_thousands(tmp_path):
    (path := tmp_path / "a.csv").write_text("price;share\n950;1.250\n453.958;0.125\n")
    assert read_table(path).numbers("share").tolist() == [1.25, 0.125]
    with pytest.raises(DataError, match=r"line 3: 'price' is '453\.958', where the point could mark"):
        read_table(path).numbers("price")
