"""Tables as people save them: what is read, and what is refused."""

import gzip
import unicodedata

import numpy as np
import pandas as pd
import pytest

import gfjax as gf
from gfjax.data import cells, sheets
from gfjax.data.arrays import Arrays
from gfjax.data.schema import Data

RNG, ROWS = np.random.default_rng(0), 60
HOUSES = pd.DataFrame(
    {
        "id": [f"h{i}" for i in range(ROWS)],
        "area": RNG.integers(-400, 12_000, ROWS) / 4,
        "city": RNG.choice(["Zürich", "oslo", "Paris, FR"], ROWS),
        "rooms": RNG.integers(1, 6, ROWS),
        "built": np.datetime64("2001-03-04") + RNG.integers(0, 5000, ROWS),
        "garden": RNG.random(ROWS) < 0.5,
        "price": RNG.integers(10**5, 10**6, ROWS) / 2,
    }
)
CLEAN = HOUSES.to_csv(index=False, lineterminator="\n")


def spelt(frame=HOUSES, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def changed(row, column, cell):
    """The header is row 1."""
    frame = HOUSES.astype(str)
    frame.loc[row - 2, column] = cell
    return spelt(frame)


@pytest.fixture
def read(tmp_path):
    def read(content, name="houses.csv", task="regress", **data):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        keys = {"target": "price", "ignore": ["id"] if "id" in str(content).lower() else []}
        return Arrays(Data(path=str(tmp_path / name), **keys | data), task, None)

    return read


def examples(arrays):
    hashes = arrays.facts["sha256"], arrays.facts.get("target_sha256")
    return hashes, arrays.batch(0, 0, 99).tobytes(), arrays.held_out.tobytes()


def test_numbers_dates_and_words_become_the_features_that_pandas_makes(read):
    arrays = read(CLEAN)
    days = (HOUSES["built"] - pd.Timestamp(0)).dt.days
    cities = pd.get_dummies(HOUSES["city"])[["oslo", "Paris, FR", "Zürich"]]
    parts = HOUSES["area"], cities, HOUSES["rooms"], days, pd.get_dummies(HOUSES["garden"])
    expected = pd.concat([*parts, HOUSES["price"]], axis=1).to_numpy(np.float32)
    found = np.concatenate([arrays.batch(0, 0, 2000), arrays.held_out])
    assert np.array_equal(
        *(np.unique(x, axis=0) for x in (np.c_[found["x"], found["y"]], expected))
    )


SPELLINGS = {
    "semicolons and empty rows": spelt(sep=";").replace("\nh7;", "\n;;;;;;\n\n  \nh7;") + ";;;\n",
    "tabs": spelt(sep="\t"),
    "decimal commas": spelt(sep=";", decimal=","),
    "decimal commas in quotes": spelt(decimal=","),
    "thousands commas": spelt(float_format="{:,}".format),
    "thousands points": spelt(
        sep=";", float_format=lambda x: f"{x:_}".replace(".", ",").replace("_", ".")
    ),
    "dates with slashes": spelt(date_format="%Y/%m/%d"),
    "exponents": spelt(float_format="%.12e"),
    "single quotes": spelt(quotechar="'", quoting=1),
    "a title that names the target": 'Price,,,\n"Houses" of 2024\ntarget,price\n\n' + CLEAN,
    "other letter cases": CLEAN.replace("price", " PRICE ").replace("id", "Id").replace("Tr", "tr"),
    "an index": spelt(index=True),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "old line ends": CLEAN.replace("\n", "\r"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "a byte-order mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": spelt(sep="\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_files_examples(read, spelling):
    arrays, clean = read(SPELLINGS[spelling], ignore="id"), read(CLEAN)
    assert examples(arrays) == examples(clean)
    assert arrays.facts["table"]["features"][1]["words"] == ["oslo", "Paris, FR", "Zürich"]


def test_parquet_and_a_compressed_file_give_them_too(read):
    clean, nested = examples(read(CLEAN)), HOUSES.assign(id=[[1, 2]] * ROWS)
    assert examples(read(nested.to_parquet(index=True), "h.parquet", ignore="id")) == clean
    assert examples(read(gzip.compress(CLEAN.encode()), "h.CSV.gz", ignore="id")) == clean
    holed = HOUSES.assign(area=HOUSES["area"].mask(HOUSES.index == 8))
    with pytest.raises(gf.GfjaxError, match="row 9 has an empty cell in the column 'area'"):
        read(holed.to_parquet(), "h.parquet", ignore="id")


def test_a_table_of_numbers_is_the_same_data_as_its_arrays(read, tmp_path):
    np.savez(tmp_path / "h.npz", x=HOUSES[["built"]].index, y=HOUSES[["price", "area"]])
    table = spelt(HOUSES[["area", "price"]].assign(n=range(ROWS)))
    arrays = Arrays(Data(path=str(tmp_path / "h.npz")), "regress", None)
    assert examples(read(table, target=["price", "area"])) == examples(arrays)


@pytest.mark.parametrize(
    ("labels", "names"), [(["b", "C", "a"], ["a", "b", "C"]), ([9, 10, -1], ["-1", "9", "10"])]
)
def test_labels_are_numbered_in_order_and_keep_their_names(read, labels, names):
    table = pd.DataFrame({"n": range(ROWS), "kind": labels * 20})
    arrays = read(spelt(table), task="classify", target="kind")
    batch = arrays.batch(0, 0, 50)
    assert arrays.facts["table"]["targets"][0]["words"] == names
    assert [names[y] for y in batch["y"]] == [str(labels[int(x) % 3]) for x in batch["x"][:, 0]]


def test_a_word_that_only_a_held_out_row_has_changes_no_training_example(read):
    clean = read(CLEAN)
    row = int(np.flatnonzero(HOUSES["price"] == clean.held_out["y"][0])[0])
    other = read(changed(row + 2, "city", "Bern"))
    assert other.batch(0, 0, 99).tobytes() == clean.batch(0, 0, 99).tobytes()
    assert not other.held_out["x"][0, 1:4].any()


def test_another_column_settles_which_mark_is_decimal(read):
    def values(cell, other):
        return set(read("a;b;price\n" + f"{cell};{other};7\n" * 9).held_out["x"][:, 0].tolist())

    assert values("1.250", "0,5") == values("1,250", "0.5") == {1250}
    assert values("1.250", "0.5") == values("1,250", "0,5") == {1.25}
    assert read("a,price\n" + "1.250,7\n" * 9).held_out["x"][0] == 1.25


TOTALS = pd.concat([HOUSES[["area", "price"]], HOUSES[["area", "price"]].sum().to_frame().T])
REFUSALS = [
    ("Title\n\n" + changed(17, "area", ""), "row 19 has an empty cell in the column 'area'"),
    (changed(17, "city", " "), "row 17 has an empty cell in the column 'city'"),
    (changed(17, "city", "OSLO"), "row 17 holds 'OSLO' .* also holds 'oslo'; spell them alike"),
    (changed(17, "city", "oslo."), r"row 17 holds 'oslo\.' .* also holds 'oslo'"),
    (changed(17, "city", "Paris,\u00a0FR"), "row 17 holds .* also holds 'Paris, FR'"),
    (changed(17, "rooms", "n/a"), "row 17 holds 'n/a' in the column 'rooms', which otherwise"),
    (changed(17, "area", "2,5"), "row 17 holds '2,5' in the column 'area'"),
    (changed(17, "built", "soon"), "row 17 holds 'soon' .* otherwise holds dates"),
    (changed(17, "price", "NaN"), "row 17 holds 'NaN' in the column 'price'; put a finite"),
    ("a,price\n" + "?,1\n" * 20 + "1,1\n2,1\n", r"row 2 holds '\?'"),
    (CLEAN.replace("h15,", "h15,1,"), "row 17, which begins 'h15', has 8 cells"),
    (CLEAN.replace("h15,", ""), "row 17, .* has 6 cells, and the header has 7"),
    ('price,a\n1,x\n2,"y\n3,z\n', "row 3 is not valid CSV"),
    ("a;price\n" + "1.234;7\n" * 9, "row 2 holds '1.234' .* decimal mark or a thousands"),
    ("a,price\n" + '"1,234",7\n' * 9, "row 2 holds '1,234' .* decimal mark or a thousands"),
    (spelt(date_format="%d/%m/%Y"), "column 'built', .* dates as 2024-01-31"),
    (spelt(HOUSES.assign(area=HOUSES["area"].map("{} m²".format))), "'area', .* no unit"),
    (spelt(TOTALS), "row 62 holds the totals"),
    (CLEAN.replace("id,", "name,"), "'name' has 60 distinct values .* add it to data.ignore"),
    (CLEAN.replace("price", "prices"), "names the target 'price'; did you mean 'prices'"),
    (CLEAN.replace("rooms", "price"), "2 columns are named 'price'"),
    (CLEAN.replace("rooms", ""), "column 4 has values and no name"),
    (CLEAN.partition("\n")[0], "no rows below its header"),
    ("", "it is empty"),
    (b"PK\x03\x04" + bytes(26) + b"[Content_Types].xml", "save the sheet as CSV"),
]


@pytest.mark.parametrize(("content", "message"), REFUSALS, ids=[m for _, m in REFUSALS])
def test_a_bad_table_is_refused_with_its_row(read, content, message):
    with pytest.raises(gf.GfjaxError, match=rf"houses\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": None, "ignore": None}, "name the column to predict in data.target"),
        ({"ignore": ["id", "room"]}, "unknown column 'room'; did you mean 'rooms'"),
        ({"ignore": ["id", "price"]}, "name a target twice"),
        ({"target": "city"}, "labels need `classify`"),
        ({"task": "classify"}, "is no label; use `task: regress`"),
        ({"task": "classify", "target": ["city", "garden"]}, "labels are one column"),
    ],
)
def test_keys_that_do_not_suit_the_table_are_refused(read, keys, message):
    with pytest.raises(gf.GfjaxError, match=message):
        read(CLEAN, **keys)


def test_a_table_past_a_limit_is_refused(read, monkeypatch):
    def with_words(count):
        return "a,price\n" + "".join(f"w{i % count},{i % 7}\n" for i in range(2 * count))

    assert read(with_words(2000)).facts["shape"][0] > 1900
    with pytest.raises(gf.GfjaxError, match=r"10,001 distinct values .* limit of 10,000"):
        read(with_words(cells.MAX_WORDS + 1))
    with pytest.raises(gf.GfjaxError, match="more than 100,000 columns"):
        read("a," * sheets.MAX_COLUMNS + "price\n")
    monkeypatch.setattr(sheets, "MAX_ROWS", 1000)
    with pytest.raises(gf.GfjaxError, match="more than 1,000 rows"):
        read(with_words(2000) + "a ragged row, which, is never reached")
