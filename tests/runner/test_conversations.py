"""Conversations as data: a chat template's tokens, of which the assistant's are scored."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from scipy import special

import gfjax as gf
from gfjax.data.corpus import TextOptions, load_corpus
from gfjax.data.schema import Data
from gfjax.errors import GfjaxError
from gfjax.models.pretrained import Checkpoint
from tests.checkpoints import reference_logits, write_checkpoint

# w1 begins the text, w2 to w4 open a turn, and w5 closes it.
_ROLE = "{{ {'system': 'w2', 'user': 'w3', 'assistant': 'w4'}[m.role] }} "
_PROMPT = "{% if add_generation_prompt %}w4 {% endif %}"
_EACH = "{{ bos_token }} {% for m in messages %}" + _ROLE
PLAIN = _EACH + "{{ m.content }} {{ eos_token }} {% endfor %}" + _PROMPT
MARKED = (
    _EACH + "{% if m.role == 'assistant' %}{%- generation -%} {{ m.content }} w5 "
    "{% endgeneration %}{% else %}{{ m.content }} w5 {% endif %}{% endfor %}" + _PROMPT
)
_ADDED = {"__type": "AddedToken", "content": "w5"}
# As Phi-3's does, it ends the text after the last turn. So no turn is written as it is when last.
ENDED = PLAIN + "{% if not add_generation_prompt %}w39{% endif %}"


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def some_turns(seed, count):
    rng = np.random.default_rng(seed)
    roles = [["user", "assistant"] * rng.integers(1, 3) for _ in range(count)]
    return [[(r, rng.integers(6, 39, rng.integers(1, 6)).tolist()) for r in own] for own in roles]


def records(conversations):
    return [
        {"messages": [{"role": role, "content": words(said)} for role, said in turns]}
        for turns in conversations
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def by_hand(turns):
    tokens, is_assistant = [1], [False]
    for role, said in turns:
        tokens += [{"system": 2, "user": 3, "assistant": 4}[role], *said, 5]
        is_assistant += [False] + [role == "assistant"] * (len(said) + 1)
    return tokens, is_assistant


def losses_by_hand(turns):
    tokens, is_assistant = map(np.array, by_hand(turns))
    log_p = special.log_softmax(reference_logits("llama", tokens)[:-1], -1)
    return -log_p[np.arange(len(log_p)), tokens[1:]][is_assistant[1:]]


def chat_model(folder, template=PLAIN, **changes):
    write_checkpoint(folder, "llama", **changes)
    settings = {"bos_token": "w1", "eos_token": _ADDED, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def read(folder, path, **options):
    found = TextOptions(path, **{"tokens": 4096} | options).scored(Checkpoint(folder))
    return [(each.tokens.tolist(), each.is_assistant.tolist()) for each in found.pieces]


TURNS = some_turns(0, 12)


@pytest.fixture
def model(tmp_path):
    return chat_model(tmp_path / "model")


@pytest.fixture
def chat(tmp_path):
    return write(tmp_path / "chat.jsonl", records(TURNS))


@pytest.mark.parametrize("template", [PLAIN, MARKED, [{"name": "default", "template": PLAIN}]])
def test_each_reply_and_its_closing_token_are_the_assistants(template, tmp_path, chat):
    assert read(chat_model(tmp_path / "m", template), chat) == list(map(by_hand, TURNS))


def test_replies_are_found_where_the_last_turn_is_written_otherwise(tmp_path, chat):
    expected = [([*tokens, 39], [*marks, True]) for tokens, marks in map(by_hand, TURNS)]
    assert read(chat_model(tmp_path / "m", ENDED), chat) == expected


def test_a_template_file_takes_the_place_of_the_settings(tmp_path, chat):
    folder = chat_model(tmp_path / "m", "w9")
    (folder / "chat_template.jinja").write_text(PLAIN)
    assert read(folder, chat) == list(map(by_hand, TURNS))


def test_parquet_and_another_column_give_the_same_tokens(model, tmp_path):
    rows = [{"id": 1, "dialog": row["messages"]} for row in records(TURNS)]
    rows[0]["dialog"][0]["name"] = "Ada"  # which is null in all the others
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    assert read(model, path, field="dialog") == list(map(by_hand, TURNS))


def test_the_loss_is_the_mean_over_the_assistants_tokens(model, chat):
    results = gf.runner.evaluate(model, chat, ["e4m3"], progress=False)
    losses, arm = list(map(losses_by_hand, TURNS)), results["arms"]["fp32"]
    assert arm["loss"] == pytest.approx(np.concatenate(losses).mean(), rel=1e-5)
    assert arm["by_window"]["loss"] == pytest.approx(list(map(np.mean, losses)), rel=1e-5)
    assert results["conversations"]["assistant_tokens"] == list(map(len, losses))
    assert results["tokens"] == sum(len(by_hand(turns)[0]) for turns in TURNS)
    low = results["arms"]["e4m3"]
    assert low["delta"]["mean"] == pytest.approx(low["loss"] - arm["loss"])

    # The standard error of a ratio of sums, with Student's t for 11 degrees of freedom.
    sums, counts = np.array([(each.sum(), len(each)) for each in losses]).T
    error = np.std(sums - arm["loss"] * counts, ddof=1) / counts.mean() / 12**0.5
    assert arm["intervals"]["loss"]["high"] - arm["loss"] == pytest.approx(2.201 * error, rel=1e-3)


def test_the_context_and_the_tokens_limit_what_is_read(model, tmp_path):
    turns = [[("user", [6] * n), ("assistant", [7, 8])] for n in (1, 3, 9, 1, 1)]
    path = write(tmp_path / "a.jsonl", records(turns))
    with (
        pytest.warns(UserWarning, match="cuts 2 of 4 conversations short. The longest has 16"),
        pytest.warns(UserWarning, match="left out 1 conversation with no token"),
    ):
        found = read(model, path, context=8, tokens=30)
    assert [tokens for tokens, _ in found] == [by_hand(turns[i])[0][:8] for i in (0, 1, 3)]
    with pytest.raises(GfjaxError, match=r"no token of the assistant's .* raise `context=`"):
        read(model, path, context=4)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("w6", "not a list of messages"),
        ([], "not a list of messages"),
        ([{"from": "human", "value": "w6"}], "message 1: .* has no `role`"),
        ([{"role": "Assistant", "content": "w6"}], "its role is 'Assistant'"),
        ([{"role": "user.", "content": "w6"}], "its role is 'user.'"),
        ([{"role": "user", "content": None}], "its `content` is None"),
        ([{"role": "user", "content": [{"type": "image"}]}], "not text"),
        ([{"role": "user", "content": "\ud800"}], "half of a surrogate pair"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line(messages, message, model, tmp_path):
    path = write(tmp_path / "a.jsonl", [*records(TURNS[:1]), {"messages": messages}])
    with pytest.raises(GfjaxError, match=f"a.jsonl: line 2: .*{message}"):
        read(model, path)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has none in chat_template.jinja"),
        ("{% for %}", "template is damaged"),
        ("{{ raise_exception('roles must alternate') }}", "line 1: .*roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ messages | length }} w6", "does not show where message 2 begins"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(template, message, tmp_path, chat):
    with pytest.raises(GfjaxError, match=message):
        read(chat_model(tmp_path / "m", template), chat)


def test_what_has_no_meaning_for_conversations_is_refused(model, chat):
    with pytest.raises(GfjaxError, match="leave `bos=` out"):
        read(model, chat, bos=True)
    with pytest.raises(GfjaxError, match=r"name a chat model in model\.pretrained"):
        load_corpus(Data(path=str(chat)), 16)


def test_a_template_that_writes_the_date_can_be_given_one(tmp_path, chat, monkeypatch):
    folder = chat_model(tmp_path / "m", "w{{ strftime_now('%d') }} " + PLAIN)
    with pytest.warns(UserWarning, match="set SOURCE_DATE_EPOCH"):
        read(folder, chat)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(19 * 24 * 3600))
    assert read(folder, chat)[0][0][:2] == [20, 1]


@pytest.mark.slow
def test_calibration_takes_whole_conversations_and_may_share_their_prompt(tmp_path):
    model, system = chat_model(tmp_path / "m"), ("system", list(range(6, 24)))
    turns = [[system, ("user", [6 + i]), ("assistant", [30 - i])] for i in range(4)]
    scored = write(tmp_path / "a.jsonl", records(turns[:2]))
    policy = ["{activations: {format: int8, scale: calibrated}}"]
    other = write(tmp_path / "b.jsonl", records(turns[2:]))
    results = gf.runner.evaluate(model, scored, policy, calibration=other, progress=False)
    assert results["calibration"]["tokens"] == 2 * len(by_hand(turns[0])[0])
    write(other, records(turns[1:]))
    with pytest.raises(GfjaxError, match="repeats what is scored"):
        gf.runner.evaluate(model, scored, policy, calibration=other, progress=False)


def test_batches_weigh_the_assistants_tokens_alike_and_no_others(model, chat):
    corpus = load_corpus(Data(path=str(chat), val_fraction=0.25), 31, Checkpoint(model))
    known = {tuple(tokens): marks for tokens, marks in map(by_hand, TURNS[:9])}
    batch = corpus.batch(0, 0, 16)
    assert batch["weight"].mean() == pytest.approx(1) and len(np.unique(batch["weight"])) == 2
    for x, y, weight in batch:
        length = np.flatnonzero(weight)[-1] + 2
        assert (x[1:] == y[:-1]).all()
        assert known[x[0], *y[: length - 1]][1:] == (weight > 0)[: length - 1].tolist()
    tuning = corpus.for_tuning()
    assert tuning.train.tolist() == list(range(8)) and len(tuning.held_out) == 1


@pytest.mark.slow
def test_a_fine_tune_learns_and_is_scored_on_the_assistants_tokens(model, chat, tmp_path):
    config = {
        "data": {"path": str(chat), "val_fraction": 0.25},
        "model": {"pretrained": str(model), "context": 31},
        "train": {"steps": 2, "batch": 2, "lr": 1e-9},
        "seeds": 1,
        "arms": {"fp32": "fp32", "e4m3": "e4m3"},
    }
    results = gf.runner.run(config, tmp_path / "run", progress=False)
    held_out = np.concatenate(list(map(losses_by_hand, TURNS[9:])))
    assert results["arms"]["fp32"]["val_loss"] == pytest.approx([held_out.mean()], rel=1e-5)
    assert results["data"]["eval_tokens"] == len(held_out)
    drawn = load_corpus(Data(**config["data"]), 31, Checkpoint(model)).batch(0, 0, 2)
    by_start = {tuple(by_hand(turns)[0][:6]): losses_by_hand(turns) for turns in TURNS}
    first = np.concatenate([by_start[tuple(x[:6])] for x in drawn["x"]]).mean()
    row = (tmp_path / "run/metrics.csv").read_text().splitlines()[:2]
    assert float(dict(zip(*(x.split(",") for x in row), strict=True))["train_loss"]) == (
        pytest.approx(first, rel=1e-5)
    )


@pytest.mark.slow
@pytest.mark.parametrize("scan", ["direct", "gradient"])
def test_a_scan_measures_the_kl_of_the_assistants_tokens(scan, model, tmp_path):
    turns = some_turns(1, 8)
    path = write(tmp_path / "a.jsonl", records(turns))
    options = {"formats": ["e5m7"], "roles": ["weights"], "scan": scan, "progress": False}
    found = gf.runner.sensitivity(model, tmp_path / "out", text=path, **options)
    policy = {"up": [{"layers": "blocks.1.mlp.up", "weights": "e5m7"}]}
    seen = write(tmp_path / "seen.jsonl", records(turns[::4]))
    expected = gf.runner.evaluate(model, seen, policy, progress=False)["arms"]["up"]["kl"]
    damage = found["sensitivity"]["roles"]["weights"]["damage"]["blocks.1.mlp.up"]
    assert damage == pytest.approx([expected], rel=0.01 if scan == "direct" else 0.3)


@pytest.mark.peers
@pytest.mark.sample
def test_tokens_and_marks_are_those_of_transformers(tmp_path):
    from transformers import PreTrainedTokenizerFast

    tools = "{% for t in tools or [] %}{{ (t | tojson)[10:-2] }} {% endfor %}{{ mood }} "
    folder = chat_model(tmp_path / "m", tools + MARKED)
    (folder / "special_tokens_map.json").write_text('{"bos_token": "w9", "eos_token": "w5"}')
    extra = {"tools": [{"name": "w7 <"}], "chat_template_kwargs": {"mood": "w8"}}
    rows = [row | extra for row in records(TURNS[:2])] + records(TURNS[2:])
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    expected = []
    for row in rows:
        given = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
        out = tokenizer.apply_chat_template(
            row["messages"], return_assistant_tokens_mask=True, **given
        )
        expected.append((out["input_ids"], list(map(bool, out["assistant_masks"]))))
    assert read(folder, write(tmp_path / "a.jsonl", rows)) == expected
