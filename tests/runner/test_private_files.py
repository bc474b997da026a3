"""What is private stays so."""

import stat

import gfjax as gf
from gfjax.data import tokens
from gfjax.data.corpus import load_corpus
from gfjax.data.schema import Data


def test_a_private_file_that_is_written_again_stays_private(tmp_path):
    (path := tmp_path / "policy.yaml").touch(0o600)
    gf.Policy("gf16").save(path)
    assert gf.Policy.load(path) == gf.Policy("gf16")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_corpus_is_cached_where_only_its_user_can_read_it(tmp_path, monkeypatch):
    monkeypatch.setenv("GFJAX_CACHE", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(tokens, "LONG", 50)
    (tmp_path / "a.txt").write_text("a secret " * 20)
    load_corpus(Data(path=str(tmp_path / "a.txt")), 2)
    assert any(cache.glob("tokens/*.bin")) and stat.S_IMODE(cache.stat().st_mode) == 0o700
