import bz2
import contextlib
import functools
import gzip
import hashlib
import http.server
import io
import json
import lzma
import pickle
import tarfile
import threading
import time
import zipfile

import numpy as np
import pytest

from gfjax.data import download, tokens
from gfjax.data.corpus import builtin_text, load_corpus
from gfjax.data.schema import Data
from gfjax.files import text_pieces

TEXT = "".join(f"line {i}: naïve φ 😀\n" for i in range(100))


def load(path, **settings):
    return load_corpus(Data(path=str(path), **settings), 8)


def test_no_paragraph_of_the_builtin_corpus_is_in_both_parts():
    train, held_out = (
        [" ".join(p.split()) for p in part.split("\n\n")[:-1]] for part in builtin_text(0.1)
    )
    assert len(train) > 1000
    assert len(held_out) > 100
    assert len({*train, *held_out}) == len(train) + len(held_out)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_gives_its_own_characters_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a b.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    corpus = load(tmp_path / "a b.txt")
    assert (
        "".join(corpus.facts["alphabet"][t] for t in corpus.train) == TEXT[: int(0.9 * len(TEXT))]
    )


def test_batches_come_from_the_training_part_and_evaluation_from_the_rest(tmp_path):
    np.save(tmp_path / "t.npy", np.arange(200, dtype=">u2"))
    corpus = load(tmp_path / "t.npy")
    batch = corpus.batch(seed=0, step=5, size=4000)
    assert (batch.min(), batch.max(), corpus.facts["vocab"]) == (0, 179, 200)
    assert (np.diff(batch) == 1).all()
    assert corpus.held_out.tolist() == [list(range(180, 189)), list(range(188, 197))]
    assert (corpus.batch(0, 5, 10) == batch[:10]).all()
    assert (
        len({corpus.batch(*args, 10).tobytes() for args in ((0, 5), (1, 5), (0, 6), (5, 0))}) == 4
    )


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (np.ones(500), "one row of integers"),
        (np.ones((50, 10), int), "one row of integers"),
        (np.arange(-1, 500), "holds -1, which is no token"),
        (np.array([{}] * 500), "not a whole .npy array"),
        (np.array([]), "is empty"),
    ],
)
def test_unusable_tokens_are_refused(tmp_path, tokens, message):
    np.save(tmp_path / "t.npy", tokens)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "t.npy")


def test_text_in_another_encoding_is_refused_not_guessed(tmp_path):
    (tmp_path / "t.txt").write_bytes("ok\ncafé".encode("latin-1") * 99)
    with pytest.raises(ValueError, match="line 2 is not valid UTF-8"):
        load(tmp_path / "t.txt")


def npz():
    np.savez(file := io.BytesIO(), tokens=np.arange(500))
    return file.getvalue()


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, TEXT)
    return file.getvalue()


RECORDS = [{"id": i, "text": "汉字, and more"} for i in range(50)]
LINES = "\n".join(map(json.dumps, RECORDS))
TABLE = "id,text\n" + '1,"a, b\nc"\n' * 50
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
OTHER_KINDS = {
    "lines.txt": (LINES.encode("utf-16"), "JSON Lines"),
    "lines.gz": (gzip.compress(LINES.encode()), r"JSON Lines.*end its name in \.jsonl"),
    "array": (json.dumps(RECORDS, indent=2).encode("utf-8-sig"), "JSON,"),
    "a.json": (json.dumps(RECORDS).encode(), "JSON,.*one record to a line"),
    "A.CSV": (TEXT.encode(), "a CSV table"),
    "a.csv.gz": (gzip.compress(TEXT.encode()), "a CSV table"),
    "table.txt": (TABLE.encode(), "a CSV table"),
    "a.txt": (gzip.compress(TEXT.encode()), "compressed with gzip"),
    "a.gz": (lzma.compress(TEXT.encode()), r"compressed with xz.*end its name in \.xz"),
    "a.bz2": (bz2.compress(TEXT.encode()), "compressed with bzip2"),
    "a.jsonl": (b"\x28\xb5\x2f\xfd\x00", "compressed with zstd"),
    "a.tar.gz": (gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "a tar archive"),
    "a.bin.gz": (gzip.compress(bytes(999)), "compressed with gzip.*unpack it"),
    "shard": (b"PAR1\x15\x04\x15\x00", "a Parquet table"),
    "archive": (npz(), "a NumPy .npz archive.*`task: classify` or `task: regress`"),
    "pytorch_model.bin": (zipped("archive/data.pkl"), "a PyTorch file"),
    "meta.bin": (pickle.dumps({"vocab_size": 65}, 4), "a pickle"),
} | {
    f"pointer{suffix}": (POINTER.encode(), "a Git LFS pointer")
    for suffix in (".txt", ".jsonl", ".json.gz", ".parquet", ".bin", ".npy", ".csv")
}


@pytest.mark.parametrize("name", OTHER_KINDS)
def test_a_file_that_is_not_what_its_name_says_is_refused_as_what_it_is(tmp_path, name):
    content, kind = OTHER_KINDS[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} is {kind}"):
        load(tmp_path / name)


@pytest.mark.parametrize(
    "start", ["[1] ", '{"a": 1} is JSON\n', "PAR1 ", "a,b\n" * 9, "Well,text\n"]
)
def test_prose_that_begins_like_another_kind_is_read(tmp_path, start):
    (tmp_path / "a.txt").write_text(start + TEXT, "utf-8")
    facts = load(tmp_path / "a.txt").facts
    assert facts["train_tokens"] + facts["held_out_tokens"] == len(start + TEXT)


@pytest.mark.parametrize(
    "header", [("Content-Length", "999"), ("Transfer-Encoding", "chunked")], ids=lambda h: h[0]
)
def test_a_download_that_is_cut_short_says_so(tmp_path, monkeypatch, header):
    class Cut(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"ff\r\nthe start")

    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Cut) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(ValueError, match=r"was cut short\); repeat"):
            download.fetch(f"http://127.0.0.1:{server.server_port}/a", "0" * 64)


def test_a_download_is_checked_and_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "t.txt").write_bytes(TEXT.encode())
    right = hashlib.sha256(TEXT.encode()).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"

        def fetch(name, sha256):
            return load_corpus(Data(url=f"{root}/{name}", sha256=sha256), 8).facts["sha256"]

        with pytest.raises(ValueError, match=f"has SHA-256 {right}"):
            fetch("t.txt", "0" * 64)
        with pytest.raises(ValueError, match=r"could not download.*data\.path=FILE"):
            fetch("gone.txt", right)
        assert not list((tmp_path / "cache").iterdir())
        expected = load(tmp_path / "t.txt", sha256=right).facts["sha256"]
        assert fetch("t.txt", right) == expected
        (tmp_path / "cache" / right).write_text("damaged")
        assert fetch("t.txt", right) == expected
        packed = gzip.compress(json.dumps({"text": TEXT}).encode())
        (tmp_path / "t.jsonl.gz").write_bytes(packed)
        assert fetch("t.jsonl.gz?download=true", hashlib.sha256(packed).hexdigest()) == expected
        server.shutdown()
    assert fetch("t.txt", right) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_read_in_pieces_is_the_same_wherever_they_are_cut(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    for size in (1, 5, 7):
        assert "".join(text_pieces(tmp_path / "a.txt", size)) == TEXT


def test_a_long_text_is_memory_mapped_and_gives_the_same_tokens(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    short = load(tmp_path / "a.txt")
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tokens, "LONG", 100)
    for _ in range(2):
        long = load(tmp_path / "a.txt")
        assert isinstance(long.train, np.memmap) and long.facts == short.facts
        np.testing.assert_array_equal(long.batch(0, 3, 4), short.batch(0, 3, 4))
        (cached,) = tmp_path.glob("cache/tokens/*.bin")
        cached.write_bytes(bytes(cached.stat().st_size))  # a damaged cache is made again


def test_a_download_that_only_drips_is_given_up(tmp_path, monkeypatch):
    class Dripping(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(OSError):
                for _ in range(2000):
                    self.wfile.write(b"x")
                    time.sleep(0.01)

    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 1)
    with http.server.HTTPServer(("127.0.0.1", 0), Dripping) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(ValueError, match=r"too slow.*pass data\.path=FILE"):
            download.fetch(f"http://127.0.0.1:{server.server_port}/a", "0" * 64)
    assert not list(tmp_path.iterdir())
