import csv
import io
import json
from decimal import Decimal
from pathlib import Path
from random import Random

import pytest

from adamk.catalogue.files import CatalogueFile
from adamk.errors import InputError

ITEMS = [(" red, shoes", "007"), ('a "b"\u2028ü', "x-1"), ("NA", None)]


def items_of(name, data):
    file = CatalogueFile(Path(name), data if isinstance(data, bytes) else data.encode())
    return [(item.content, item.id) for item in file.items()]


def parquet_of(**columns):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table(columns), stream := io.BytesIO())
    return stream.getvalue()


def csv_of(rows, **dialect):
    csv.writer(stream := io.StringIO(), **dialect).writerows(rows)
    return stream.getvalue()


OBJECTS = [{"id": name, "text": text, "price": 3} for text, name in ITEMS]
ROWS = [(name, text) for text, name in ITEMS]
FORMS = {
    "plain.csv": csv_of([("id", "text"), *ROWS], lineterminator="\n"),
    "excel.CSV": csv_of([("ID", "Text", "", ""), *((*row, "", "") for row in ROWS), ("",) * 4]),
    "german.csv": csv_of([("", ""), ("id", "text"), *ROWS], delimiter=";"),
    "separator.csv": "sep=;\n" + csv_of([("id", "text"), *ROWS], delimiter=";"),
    "quoted.csv": csv_of([("id", "text"), *ROWS], quoting=csv.QUOTE_ALL),
    "pandas.csv": csv_of([("", "id", "text"), *((at, *row) for at, row in enumerate([*ROWS, ("", "")]))]),
    "typed.csv": 'id,text\n007," red, shoes"\n \nx-1,"a ""b""\u2028ü"\n,NA',
    "joined.csv": csv_of([("id", "text"), ROWS[0], ("id", "text"), *ROWS[1:]]),
    "wide.csv": csv_of([("id", "text", "price, net", "token_ids"), *((*row, "9" * 200_000, "[]") for row in ROWS)]),
    "net.csv": csv_of([("id", "text", '"a, b, c, d"'), *ROWS], delimiter=";"),
    "capitals.ndjson": "\n".join(json.dumps({"ID": name, "Text": text}) for text, name in ITEMS),
    "tabs.tsv": csv_of([("id", "text"), *ROWS], delimiter="\t"),
    "one-line.json": json.dumps(OBJECTS),
    "indented.json": json.dumps([None, *OBJECTS, "", {}], indent=2, ensure_ascii=False) + "\n",
    "lines.jsonl": "\n\n".join(json.dumps(each, ensure_ascii=False) for each in OBJECTS),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("windows", [False, True])
def test_every_form_gives_the_same_items(name, windows):
    text = "\ufeff" + FORMS[name].replace("\r\n", "\n").replace("\n", "\r\n") if windows else FORMS[name]
    assert items_of(name, text) == ITEMS


def test_a_line_of_text_is_kept_as_it_is():
    text = '\ufeff a \r\n\r\n \t\n1 2\r"b"\u2028c'
    assert items_of("list", text) == [
        (" a ", None),
        ("1 2", None),
        ('"b"\u2028c', None),
    ]


def test_spaces_and_commas_stay_text():
    assert items_of("a.json", '["a", " ", "\\n", ""]') == [("a", None), (" ", None), ("\n", None)]
    assert items_of("a.tsv", "text\n red, 9,") == [(" red, 9,", None)]
    assert items_of("a.csv", 'text,id,"price, net"\n red,1,3') == [(" red", "1")]


def test_parquet_has_text_or_token_ids():
    texts, names = zip(*ITEMS, strict=True)
    assert items_of("a.parquet", parquet_of(Text=[*texts, None], id=[*names, None], price=[1, 2, 3, None])) == ITEMS
    data = parquet_of(token_ids=[[1, 2], None, [3]], id=[17.0, float("nan"), None])
    assert items_of("a.parquet", data) == [([1, 2], "17"), ([3], None)]
    assert items_of("a.parquet", parquet_of(text=["a"], id=[Decimal(17)])) == [("a", "17")]
    with pytest.raises(InputError, match=r"a\.parquet, row 2: An item needs either"):
        items_of("a.parquet", parquet_of(text=["a", None], sku=[1, 2]))
    with pytest.raises(InputError, match=r"Cannot read a\.parquet as Parquet"):
        items_of("a.parquet", data[:-9])


@pytest.mark.parametrize("cell", ["1 2 30", '"1,2,30"', '"[1, 2, 30]"', "[ 1  2 30]", '"(1, 2, 30)"'])
def test_token_ids_in_a_cell(cell):
    assert items_of("a.csv", f"token_ids\n{cell}") == items_of("a.json", "[[1, 2, 30]]") == [([1, 2, 30], None)]


def test_without_text_a_space_after_a_comma_means_nothing():
    assert items_of("a.csv", 'Token IDs, ID\n1 2, a\n"[3, 4]", "b, c"') == [([1, 2], "a"), ([3, 4], "b, c")]


@pytest.mark.parametrize(
    ("name", "data", "line", "cause"),
    [
        ("a.txt", "a\nb\né".encode("cp1252"), 3, "not UTF-8"),
        ("a.csv", "text\na".encode("utf-16"), 1, "not UTF-8"),
        ("a.txt", "a\nb".encode("utf-16-le"), 1, "not UTF-8"),
        ("a.csv", "red\nblue", 1, "needs a column named text or token_ids, and has 'red'"),
        ("a.csv", "text,Text\na,b", 1, "two columns named text"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,red, shoes', 4, "more cells than the header"),
        ("a.csv", 'text\na\n"b\nc', 3, "not valid CSV"),
        ("a.csv", "id,text\n1,a\n2,", 3, "needs either text or token_ids"),
        ("a.csv", "text,note\na,\n,b", 3, "needs either text or token_ids"),
        ("a.csv", "text,token_ids\na,1", 2, "has both"),
        ("a.csv", "id, text\n1, a", 1, "a space is part of a cell's text"),
        ("a.csv", "text,,\nred, shoes,", 2, "more cells than the header"),
        ("a.tsv", 'id\ttext\n1\t"big sale\n2\tboots\n3\tmonitor 27"', 2, "takes in the next lines"),
        ("a.csv", "token_ids\n1 2\n1 -2", 3, "a list of whole numbers"),
        ("a.json", '{"a": "b"}', 1, "must be a JSON list"),
        ("a.json", '[\n"a",\n5\n]', 3, "The row is 5"),
        ("a.json", '[\n"a"\n"b"]', 3, "not valid JSON"),
        ("a.json", '["a",\n"b"', 2, "not valid JSON"),
        ("a.json", '["a"]\n["b"]', 1, "not valid JSON"),
        ("a.json", "[" * 100_000, 1, "not valid JSON"),
        ("a.jsonl", '"a"\n\n{"title": "b"}', 3, "needs either text or token_ids"),
        ("a.jsonl", '"a"\nb', 2, "not one JSON value"),
        ("a.jsonl", "[1, true]", 1, "a list of whole numbers"),
        ("a.jsonl", '{"text": 5}', 1, "text must be a string"),
        ("a.jsonl", '{"text": "a", "id": 1.5}', 1, "id must be a string or a whole number"),
        ("a.jsonl", '"\\ud83d"', 1, "half of a UTF-16 pair"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_by_its_line(name, data, line, cause):
    with pytest.raises(InputError, match=f"{name}, line {line}: .*{cause}"):
        items_of(name, data)


@pytest.mark.parametrize("seed", range(20))
def test_any_text_survives_csv_and_json(seed):
    random = Random(seed)
    texts = ["".join(random.choices(" ,;\t\"'\n\r\\[]0é\u2028", k=random.randint(0, 6))) + "a" for _ in range(50)]
    expected = [(text, None) for text in texts]
    assert items_of("a.csv", csv_of([["text"], *([text] for text in texts)])) == expected
    assert items_of("a.json", json.dumps(texts, indent=random.choice([None, 1]), ensure_ascii=False)) == expected
