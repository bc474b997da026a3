"""Windows start with the BOS token where the model's tokenizer adds one."""

import json

import numpy as np
import pytest

from gfjax.data.corpus import load_corpus
from gfjax.data.schema import Data
from gfjax.errors import GfjaxError
from gfjax.models.pretrained import Checkpoint
from gfjax.runner.model.experiment import load_config
from gfjax.runner.store.runs import run_ids
from tests.checkpoints import template, with_post_processor, write_checkpoint
from tests.support import windows_of

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
# Each post-processor, and what it makes the start of "w5 w6 w7 w8".
PROCESSORS = {
    "none": (None, [5, 6, 7, 8]),
    "bytes": (_BYTES, [5, 6, 7, 8]),
    "end": (template("A", 3), [5, 6, 7, 8]),
    "start": (template(2, "A"), [2, 5, 6, 7]),
    "zero": (template(0, "A"), [0, 5, 6, 7]),
    "both": (template(2, "A", 3), [2, 5, 6, 7]),
    "llama3": ({"type": "Sequence", "processors": [_BYTES, template(2, "A")]}, [2, 5, 6, 7]),
    "bert": ({"type": "BertProcessing", "cls": ["w2", 2], "sep": ["w3", 3]}, [2, 5, 6, 7]),
}


@pytest.fixture
def model(tmp_path):
    """Its tokenizer starts a text with 2, and its config.json names another token."""
    folder = write_checkpoint(tmp_path, "llama", bos_token_id=1, eos_token_id=2)
    return Checkpoint(with_post_processor(folder, template(2, "A")))


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_tokenizer_decides_on_bos_and_a_choice_overrules_it(name, tmp_path):
    processor, expected = PROCESSORS[name]
    folder = with_post_processor(write_checkpoint(tmp_path, "llama", bos_token_id=1), processor)
    (text := tmp_path / "a.txt").write_text("w5 w6 w7 w8")
    checkpoint = Checkpoint(folder)
    assert windows_of(checkpoint, text, 4, 4).tolist() == [expected]
    assert checkpoint.prompt("w5 w6 w7 w8")[:4].tolist() == expected
    assert windows_of(checkpoint, text, 4, 4, bos=False).tolist() == [[5, 6, 7, 8]]
    token = 1 if expected[0] == 5 else expected[0]
    assert windows_of(checkpoint, text, 4, 4, bos=True).tolist() == [[token, 5, 6, 7]]


@pytest.mark.peers
@pytest.mark.parametrize("add_bos_token", [None, False, True])
@pytest.mark.parametrize("name", PROCESSORS)
def test_a_text_starts_as_in_transformers(name, add_bos_token, tmp_path):
    from transformers import AutoTokenizer

    folder = write_checkpoint(tmp_path, "llama", bos_token_id=1)
    with_post_processor(folder, PROCESSORS[name][0])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w4"}
    settings |= {} if add_bos_token is None else {"add_bos_token": add_bos_token}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs = AutoTokenizer.from_pretrained(folder)("w5 w6 w7 w8").input_ids
    assert Checkpoint(folder).prompt("w5 w6 w7 w8")[:4].tolist() == theirs[:4]


@pytest.mark.parametrize(
    "stored", [[5, 6, 7, 8, 9, 10], [2, 5, 6, 7, 8, 9, 10], [2, 5, 6, 7, 2, 8, 9, 10]]
)
def test_tokens_that_hold_bos_already_get_no_second_one(stored, model, tmp_path):
    np.save(tmp_path / "a.npy", stored)
    assert windows_of(model, tmp_path / "a.npy", 8, 4).tolist() == [[2, 5, 6, 7], [2, 8, 9, 10]]
    assert model.prompt("w2 w5").tolist() == [2, 5]


def test_without_tokenizer_json_its_settings_decide(tmp_path):
    folder = write_checkpoint(tmp_path, "llama", bos_token_id=1)
    (folder / "tokenizer.json").unlink()
    np.save(tokens := tmp_path / "a.npy", [5, 6, 7, 8])
    assert windows_of(Checkpoint(folder), tokens, 4, 4).tolist() == [[5, 6, 7, 8]]
    (folder / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    assert windows_of(Checkpoint(folder), tokens, 4, 4).tolist() == [[1, 5, 6, 7]]


def test_every_window_of_a_fine_tune_starts_with_one_bos(model, tmp_path):
    """The token between its documents is the BOS token too."""
    (path := tmp_path / "a.jsonl").write_text('{"text": "w5 w6 w7"}\n' * 50)
    corpus = load_corpus(Data(path=str(path)), 3, model)
    rows = {(2, 5, 6, 7), (2, 6, 7, 2), (2, 7, 2, 5)}
    for windows in (corpus.batch(0, 0, 64), corpus.held_out):
        assert set(map(tuple, windows.tolist())) == rows
    without = load_corpus(Data(path=str(path), bos=False), 3, model)
    assert set(without.batch(0, 0, 64)[:, 0]) == {2, 5, 6, 7}
    assert corpus.facts == without.facts | {"bos": 2}


def test_only_a_fine_tune_that_gets_bos_has_a_new_id(model, tmp_path):
    def ids(**data):
        data["path"], pretrained = tmp_path / "text.txt", {"pretrained": tmp_path, "context": 8}
        experiment = load_config({"data": data, "model": pretrained, "arms": {"a": "fp32"}})
        facts = load_corpus(experiment.data, 8, experiment.origin.checkpoint).facts
        return run_ids(experiment, facts, experiment.arms["a"])

    by_default, with_bos, without = ids(), ids(bos=True), ids(bos=False)
    with_post_processor(tmp_path, None)
    assert by_default == with_bos != without == ids()


def test_a_start_that_cannot_be_given_is_refused(tmp_path):
    with pytest.raises(GfjaxError, match=r"data\.bos needs model\.pretrained"):
        load_corpus(Data(bos=True), 8)
    folder = with_post_processor(write_checkpoint(tmp_path, "llama"), template(2, 3, "A"))
    with pytest.raises(GfjaxError, match=r"starts a text with the tokens \[2, 3\].*`bos=False`"):
        Checkpoint(folder).prompt("w5")
    with_post_processor(folder, template(2, "A") | {"special_tokens": {}})
    with pytest.raises(GfjaxError, match="damaged post_processor"):
        Checkpoint(folder).prompt("w5")
