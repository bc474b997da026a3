"""Corpora in the containers that people keep them in."""

import gzip
import io
import itertools
import json
import lzma
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from gfjax.data import documents, tokens
from gfjax.data.corpus import load_corpus
from gfjax.data.schema import Data
from gfjax.errors import GfjaxError
from gfjax.models.pretrained import Checkpoint
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.runs import run_ids
from tests.checkpoints import write_checkpoint
from tests.support import windows_of

DOCUMENTS = [f"w{i} w{i + 9}\nφ\u2028😀 w{2 * i}" + "\n" * (i % 3) for i in range(12)]
JOINED = "\n\n".join(DOCUMENTS)
PACKERS = {"gz": gzip.compress, "xz": lzma.compress, "zst": zstandard.compress}


def lines(texts, field="text", **options):
    return "".join(json.dumps({"id": 1, field: text}, **options) + "\n" for text in texts).encode()


def parquet(texts, dtype=None):
    table = pa.table({"id": range(len(texts)), "text": pa.array(texts, dtype)})
    pq.write_table(table, file := io.BytesIO(), row_group_size=5)
    return file.getvalue()


def in_frames(pack, content):
    return pack(content[:101]) + pack(content[101:])


LINES = lines(DOCUMENTS)
ONE_TEXT = {
    "a.txt": {"a.txt": JOINED.encode()},
    **{f"a.{end}": {f"a.{end}": in_frames(pack, JOINED.encode())} for end, pack in PACKERS.items()},
}
SEVERAL = {
    "a.jsonl": {"a.jsonl": LINES},
    "raw.ndjson": {"raw.ndjson": lines(DOCUMENTS, ensure_ascii=False).rstrip()},
    "WINDOWS.JSONL": {"WINDOWS.JSONL": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n \r\n")},
    "utf16.jsonl": {"utf16.jsonl": LINES.decode().encode("utf-16")},
    "marks.jsonl": {"marks.jsonl": LINES.replace(b'{"id', b'\xef\xbb\xbf{"id')},
    "crlf.jsonl": {"crlf.jsonl": lines("\ufeff" + d.replace("\n", "\r\n") for d in DOCUMENTS)},
    "blank.jsonl": {"blank.jsonl": lines(["", *DOCUMENTS[:3], " \n", *DOCUMENTS[3:]])},
    **{f"c4.json.{e}": {f"c4.json.{e}": in_frames(pack, LINES)} for e, pack in PACKERS.items()},
    "a.parquet": {"a.parquet": parquet(DOCUMENTS)},
    "coded.parquet": {"coded.parquet": parquet(DOCUMENTS, pa.dictionary(pa.int8(), pa.string()))},
    "texts": {f"texts/{i // 5}/{i}.txt": d.encode("utf-8-sig") for i, d in enumerate(DOCUMENTS)}
    | {"texts/empty.txt": b"", "texts/.DS_Store": b"\0", "texts/.git/HEAD": b"ref"},
    "shards": {f"shards/{i}.jsonl.gz": gzip.compress(lines([d])) for i, d in enumerate(DOCUMENTS)},
    "mixed/**/part*": {
        "mixed/part1.txt": DOCUMENTS[0].encode(),
        "mixed/part2/a.jsonl": lines(DOCUMENTS[1:7]),
        "mixed/z/part3.parquet": parquet(DOCUMENTS[7:]),
        "mixed/other.txt": b"other",
    },
}
CONTAINERS = ONE_TEXT | SEVERAL


@pytest.fixture(autouse=True)
def save(tmp_path, monkeypatch):
    """Writes files into the working folder, whose name would be a glob if it did not exist."""
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "v[1]").mkdir()
    monkeypatch.chdir(folder)

    def write(files):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    return write


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """By the eos_token_id of their configs."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return {
        name: Checkpoint(write_checkpoint(folder / str(name), "llama", eos_token_id=eos))
        for name, eos in ((None, None), (39, [39, 38]))
    }


def load(path, checkpoint=None, **settings):
    return load_corpus(Data(path=str(Path(path).absolute()), **settings), 2, checkpoint)


def whole(corpus):
    """Its tokens, of which the training part is a view."""
    count = corpus.facts["train_tokens"] + corpus.facts["held_out_tokens"]
    return np.asarray(corpus.train.base).ravel()[-count:].tolist()


def text_of(corpus):
    return "".join(corpus.facts["alphabet"][token] for token in whole(corpus))


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_same_documents_give_the_same_run_in_every_container(save, monkeypatch, is_cached):
    experiment = load_config({"arms": {"fp32": "fp32"}, "model": {"layers": 1, "context": 2}})
    save(ONE_TEXT["a.txt"])
    expected = run_ids(experiment, load("a.txt").facts, experiment.arms["fp32"])
    if is_cached:
        monkeypatch.setattr(tokens, "LONG", 50)
        monkeypatch.setattr(documents, "PIECE", 7)
    for path, files in CONTAINERS.items():
        save(files)
        corpus = load(path)
        assert text_of(corpus) == JOINED and isinstance(corpus.train, np.memmap) == is_cached, path
        assert run_ids(experiment, corpus.facts, experiment.arms["fp32"]) == expected, path


@pytest.mark.parametrize("long", [2**24, 50])
@pytest.mark.parametrize("eos", [None, 39])
def test_the_end_of_text_token_stands_between_documents(save, monkeypatch, checkpoints, eos, long):
    monkeypatch.setattr(tokens, "LONG", long)
    checkpoint = checkpoints[eos]
    plain = checkpoint.tokenize(JOINED).tolist()
    apart = [token for d in DOCUMENTS for token in (eos, *checkpoint.tokenize(d))][1:]
    for path, files in CONTAINERS.items():
        save(files)
        expected = apart if eos and path in SEVERAL else plain
        assert whole(load(path, checkpoint)) == expected, path
        assert windows_of(checkpoint, path, 30, 3).ravel().tolist() == expected[:30], path


ARTICLE = "".join(f"\n = w{i} = \n\n w{i + 9} φ w{i} . \n" for i in range(12)) + " w3 w4"
ENDED = ARTICLE.splitlines(keepends=True)
BY_LINE = {
    "wiki.parquet": {"wiki.parquet": parquet([row for line in ENDED for row in ("", line)])},
    "ended.jsonl": {"ended.jsonl": lines(ENDED)},
    "odd.jsonl": {"odd.jsonl": lines([*ENDED[:3], ENDED[3].rstrip("\n"), *ENDED[4:]])},
    "crlf.jsonl": {"crlf.jsonl": lines(line.replace("\n", "\r\n") for line in ENDED)},
    "bare.jsonl": {"bare.jsonl": lines(ARTICLE.split("\n"))},
    "shards": {"shards/0.parquet": parquet(ENDED[:22]), "shards/1.parquet": parquet(ENDED[22:])},
}


@pytest.mark.parametrize("long", [2**24, 50])
def test_rows_that_are_lines_give_the_tokens_of_their_text(save, monkeypatch, checkpoints, long):
    monkeypatch.setattr(tokens, "LONG", long)
    expected = checkpoints[39].tokenize(ARTICLE).tolist()
    for path, files in BY_LINE.items():
        save(files)
        assert text_of(load(path)) == ARTICLE, path
        assert whole(load(path, checkpoints[39])) == expected, path
        assert windows_of(checkpoints[39], path, 60, 3).ravel().tolist() == expected[:60], path


def test_documents_beside_lines_stay_apart(save, checkpoints):
    save({"set/0.jsonl": lines(["w1\n", "w2\n"] * 500 + ["w3\nw4\n", "w5\n", "w6\n"])})
    save({"set/1.jsonl": lines(["w7", "", "w8\n", "w9"])})
    save({"set/2.jsonl": lines(["w10\n", "w11\n\n"])})
    found = whole(load("set", checkpoints[39]))
    assert found == [1, 2] * 500 + [39, 3, 4, 39, 5, 6, 39, 7, 39, 8, 39, 9, 39, 10, 39, 11]


def test_a_long_text_is_cut_at_the_same_places_in_every_container(save, monkeypatch, checkpoints):
    monkeypatch.setattr(documents, "PIECE", 7)
    text = "w11 w12 w13 w14 " * 9  # with no line's end, so that words are cut
    save({"a.txt": text.encode(), "a.jsonl": lines([text])})
    save({"a.txt.zst": in_frames(zstandard.compress, text.encode())})
    for checkpoint in checkpoints.values():
        cut = [t for i in range(0, len(text), 7) for t in checkpoint.tokenize(text[i : i + 7])]
        assert cut != checkpoint.tokenize(text).tolist()
        for path in ("a.txt", "a.jsonl", "a.txt.zst"):
            assert whole(load(path, checkpoint)) == cut, path
    save({"short.txt": text[: 16 * 7].encode()})
    assert whole(load("short.txt", checkpoint)) == checkpoint.tokenize(text[: 16 * 7]).tolist()


def test_cached_tokens_are_those_of_the_field_and_the_separator(save, monkeypatch, checkpoints):
    monkeypatch.setattr(tokens, "LONG", 50)
    save({"a.jsonl": (json.dumps({"text": "w1 w2 w3", "body": "w4 w5 w6"}) + "\n").encode() * 20})
    assert text_of(load("a.jsonl")).startswith("w1 w2 w3\n\nw1")
    assert text_of(load("a.jsonl", field="body")).startswith("w4 w5 w6\n\nw4")
    assert whole(load("a.jsonl", checkpoints[None]))[:5] == [1, 2, 3, 1, 2]
    assert whole(load("a.jsonl", checkpoints[39]))[:5] == [1, 2, 3, 39, 1]
    assert windows_of(checkpoints[39], "a.jsonl", 4, 4, field="body").tolist() == [[4, 5, 6, 39]]
    monkeypatch.setattr(documents, "_texts", None)  # the cache is read in place of the documents
    assert text_of(load("a.jsonl")).startswith("w1")


def test_a_field_is_refused_where_it_picks_nothing(save, checkpoints):
    save({"a.txt": JOINED.encode(), "a.bin": bytes(400)})
    for path in (None, "a.txt", "a.bin"):
        with pytest.raises(GfjaxError, match=r"`field` picks a column.*leave it out"):
            load_corpus(Data(path=path, field="text"), 2)
    with pytest.raises(GfjaxError, match="`field` picks a column"):
        windows_of(checkpoints[39], "a.txt", 4, 4, field="text")


def damaged(content):
    return content[:-9] + bytes([content[-9] ^ 0xFF]) + content[-8:]


FAULTS = {
    "field.jsonl": (LINES + lines(["a"], "body"), "line 13 has no field 'text'.*field.*'body'"),
    "null.jsonl": (b"\n" + LINES + lines([None]), "line 14: the field 'text' is null"),
    "list.jsonl": (lines([["a"]]), r"line 1: the field 'text' is \['a'\], not a string"),
    "cut.jsonl": (LINES[:-9], "line 12 is not JSON"),
    "deep.jsonl": (LINES + b"[" * 99_999, "line 13 is not JSON"),
    "bare.jsonl": (LINES + b'"a"', "line 13 is 'a', not a record"),
    "half.jsonl": (LINES + lines(["\ud83d"]), r"line 13: .*'\\ud83d', half of a surrogate pair"),
    "latin.jsonl.gz": (gzip.compress(LINES + b'{"text": "\xe9"}'), "line 13 is not valid UTF-8"),
    "null.parquet": (parquet([*DOCUMENTS, None]), "row 13: the field 'text' is null"),
    "numbers.parquet": (parquet([5]), "row 1: the field 'text' is 5, not a string"),
    "cut.parquet": (parquet(DOCUMENTS)[:-9], "is cut off or damaged"),
    "blank.jsonl": (lines(["", " "]), "is empty"),
}
for end, pack in PACKERS.items():
    FAULTS |= {
        f"cut.jsonl.{end}": (pack(LINES) + pack(LINES)[:14], "is cut off at line 13; fetch"),
        f"none.jsonl.{end}": (b"", "is cut off at line 1;"),
        f"later.jsonl.{end}": (pack(LINES) + b"?" + pack(LINES), "is damaged at line 13 or later"),
    }
FAULTS["flipped.txt.gz"] = (damaged(gzip.compress(JOINED.encode(), 0)), "is damaged")


def test_a_fault_is_refused_with_its_file_and_its_row(save):
    for name, (content, message) in FAULTS.items():
        save({name: content})
        with pytest.raises(GfjaxError, match=f"{name}:? {message}"):
            load(name)


def test_parquet_names_its_columns_and_its_extra(save, monkeypatch):
    save(SEVERAL["a.parquet"])
    with pytest.raises(GfjaxError, match=r"has no field 'txt'.*'text', 'id'"):
        load("a.parquet", field="txt")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(GfjaxError, match=r"pip install '\.\[parquet\]'"):
        load("a.parquet")


@pytest.mark.parametrize("path", ["set", "set/*"])
def test_what_describes_a_data_set_is_left_out_with_a_warning(save, path):
    save({"set/data/train.json": LINES, "set/README.md": b"a", "set/dataset_info.json": b"{}"})
    save({"set/.gitattributes": b"a", "set/_SUCCESS": b"", "set/__MACOSX/a.json": b"a"})
    with pytest.warns(UserWarning, match="left out of the corpus: README.md, dataset_info.json$"):
        assert text_of(load(path)) == JOINED


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.txt", "b.txt", "get.py"], r"kinds, such as a\.txt and get\.py.*set/\*\*/\*\.txt'"),
        (["train-0.txt", "test-0.txt"], "several splits, such as train-0.txt and test-0.txt"),
        (["train/0.txt", "validation/0.txt"], "several splits"),
        (["a.txt", "a.txt.gz"], "the same text twice"),
        (["0.bin", "1.bin"], "one of 2 files; name one file of tokens"),
        ([".hidden"], "no file of a corpus is in this folder"),
    ],
)
def test_a_folder_that_may_hold_the_wrong_thing_is_refused(save, names, message):
    save({f"set/{name}": JOINED.encode() for name in names})
    with pytest.raises(GfjaxError, match=message):
        load("set")


def test_a_path_that_exists_is_never_a_glob(save):
    save({"a[12].txt": JOINED.encode(), "a1.txt": b"1" * 30, "a2.txt": b"2" * 30})
    assert text_of(load("a[12].txt")) == JOINED
    assert text_of(load("a[21].txt")) == "1" * 30 + "\n\n" + "2" * 30
    with pytest.raises(GfjaxError, match="no file of a corpus matches this glob"):
        load("b*.txt")
    with pytest.raises(GfjaxError, match="sha256 checks one file"):
        load("a?.txt", sha256="0" * 64)


def test_links_are_followed_but_not_in_a_circle(save, tmp_path):
    save({"blobs/4f2a": lines(DOCUMENTS[:6]), "more/b.jsonl": lines(DOCUMENTS[6:]), "set/.x": b""})
    folder = tmp_path / "v[1]"
    (folder / "set/a.jsonl").symlink_to("../blobs/4f2a")
    (folder / "set/more").symlink_to("../more")
    assert text_of(load("set")) == JOINED
    (folder / "more/back").symlink_to("../set")
    with pytest.raises(GfjaxError, match="links to a folder that it is in"):
        load("set")


def llmc(date, version, values):
    header = np.zeros(256, "<i4")
    header[:3] = date, version, len(values)
    return header.tobytes() + values.tobytes()


def test_a_bin_gives_its_tokens(save, checkpoints):
    values = np.arange(100) ** 3 % 50257
    save({"train.bin": values.astype("<u2").tobytes()})
    save({"gpt2.bin": llmc(20240520, 1, values.astype("<u2"))})
    save({"llama.bin": llmc(20240801, 7, values.astype("<u4"))})
    for path in ("train.bin", "gpt2.bin", "llama.bin"):
        assert load(path).train.tolist() == values[:90].tolist()
        assert windows_of(checkpoints[39], path, 4, 4).tolist() == [[0, 1, 8, 27]]
    with pytest.raises(GfjaxError, match="holds 64, which is no token from 0 to 39"):
        windows_of(checkpoints[39], "train.bin", 5, 5)


def drawn(vocab, count, is_even):
    """Tokens that are all as likely, or whose frequencies fall as those of words do."""
    shares = np.ones(vocab) if is_even else 1 / np.arange(1, vocab + 1)
    return np.random.default_rng(0).choice(vocab, count, p=shares / shares.sum())


@pytest.mark.parametrize("is_even", [False, True])
@pytest.mark.parametrize("count", [4000, 40_000])
def test_a_bin_is_read_as_its_dtype_says_and_never_taken_for_uint16(save, count, is_even):
    cases = [("uint8", vocab) for vocab in (4, 65, 200, 256)]
    cases += itertools.product(["<u2", ">u2", "float32", "int32"], [4, 65, 300, 32000, 50257])
    for dtype, vocab in cases:
        values = drawn(vocab, count, is_even)
        save({"a.bin": values.astype(dtype).tobytes()})
        with warnings.catch_warnings(action="error"):
            assert whole(corpus := load("a.bin", dtype=dtype)) == values.tolist()
        if dtype == "<u2":
            assert load("a.bin").facts == corpus.facts
        else:
            with pytest.raises(GfjaxError, match=r"set data\.dtype or `dtype=`"):
                load("a.bin")


def test_a_dtype_that_cannot_be_right_is_refused_or_doubted(save, checkpoints):
    values = drawn(60, 400, is_even=True)
    save({"a.bin": values.astype("<u2").tobytes(), "a.txt": JOINED.encode()})
    save({"llmc.bin": llmc(20240520, 1, values.astype("<u2")), "odd.bin": bytes(402)})
    save({"half.bin": np.append(values, 0.5).astype("<f4").tobytes()})
    for path, dtype, message in [
        ("a.bin", "short words", "give NumPy's name"),
        ("a.bin", "object", "give NumPy's name"),
        ("a.txt", "uint8", "is for a .bin file"),
        ("llmc.bin", "uint8", "says uint16, not uint8"),
        ("odd.bin", "float32", "no whole number of float32"),
        ("half.bin", "float32", "holds 0.5, which is no token"),
    ]:
        with pytest.raises(GfjaxError, match=message):
            load(path, dtype=dtype)
    with pytest.warns(UserWarning, match="read as uint8, as asked, but it looks like uint16"):
        load("a.bin", dtype="uint8")
    save({"a.bin": np.array([3, 4, 5, 6, 40], ">u2").tobytes()})
    assert windows_of(checkpoints[39], "a.bin", 4, 4, dtype=">u2").tolist() == [[3, 4, 5, 6]]
    with pytest.raises(GfjaxError, match="holds 40, which is no token from 0 to 39"):
        windows_of(checkpoints[39], "a.bin", 5, 5, dtype=">u2")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.arange(99, dtype="<u2").tobytes()[:-1], "197 bytes are an odd number"),
        (np.arange(99, dtype="<u4").tobytes(), "looks like uint32"),
        (np.arange(0, 150_000, 999, dtype="<u4").tobytes(), "looks like uint32"),
        (np.arange(99, dtype="<i8").tobytes(), "looks like uint64"),
        (np.random.default_rng(0).standard_normal(99, "f").tobytes(), "looks like float32"),
        (np.array([65000, 65535] * 50, "<u2").tobytes(), "it may be of any type"),
        (JOINED.encode(), "it is text"),
        (llmc(20240520, 1, np.arange(99, dtype="<u2"))[:-2], "header calls for 1,222"),
        (llmc(20240326, 3, np.ones(99, "<f4")), "llm.c's weights"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bin_of_something_else_is_refused(save, content, message):
    save({"a.bin": content})
    with pytest.raises(GfjaxError, match=re.escape(message)):
        load("a.bin")
