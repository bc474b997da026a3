import pytest

import gfjax as gf
from gfjax.policy.export import policy_as_data
from gfjax.policy.policy import Syntax
from gfjax.policy.yaml import parse_yaml

MAC16 = gf.Format(6, 9, bias=35, subnormals="flush")
CASES = {
    "GF16": gf.Policy("gf16"),
    "golden": gf.Policy.golden(),
    "{format: gf16, rounding: up}": gf.Policy(gf.Quantizer("gf16", rounding="up")),
    "{exp_bits: 4, man_bits: 3}": gf.Policy("float8_e4m3"),
    "{matmul: e4m3, gradients: {format: e5m2, overflow: saturate}}": gf.Policy(
        gf.Precision(matmul="e4m3", gradients=gf.Quantizer("e5m2", overflow="saturate"))
    ),
    "{per_block: [fp16, {matmul: gf16}]}": gf.Policy.per_block(
        ["fp16", gf.Precision(matmul="gf16")]
    ),
    "[golden, {layers: head, depth: [0.2, 1], time: [0, 0.9], compute: bf16}]": gf.Policy(
        gf.Policy.golden(), gf.Rule("head", "bf16", depth=(0.2, 1), time=(0, 0.9))
    ),
    "schema: 1\nformats: {Mac16: {exp_bits: 6, man_bits: 9, bias: 35, subnormals: flush}}\n"
    "policy: {weights: mac16}": gf.Policy(gf.Precision(weights=MAC16)),
}


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "policy.yaml").write_bytes(text.encode(encoding))
    return gf.Policy.load(tmp_path / "policy.yaml")


@pytest.mark.parametrize(("text", "policy"), CASES.items())
def test_a_file_gives_the_policy_that_python_does_and_can_be_written_back(tmp_path, text, policy):
    loaded = load(tmp_path, text)
    assert loaded == policy
    again = Syntax().policy(policy_as_data(loaded))
    assert again.rules == policy.rules
    assert [str(r.precision) for r in again.rules] == [str(r.precision) for r in loaded.rules]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_make_no_difference(tmp_path, encoding, newline):
    text = f"# φ{newline}matmul: gf16{newline}outputs: bf16{newline}"
    assert load(tmp_path, text, encoding) == gf.Policy(gf.Precision(matmul="gf16", outputs="bf16"))


def test_a_file_may_name_another_beside_it(tmp_path):
    (tmp_path / "base.yaml").write_text("gf16")
    assert load(tmp_path, "[base.yaml, {weights: bf16}]") == gf.Policy(
        "gf16", gf.Precision(weights="bf16")
    )


def test_yaml_is_1_2_and_keys_stay_text():
    text = "lr: 1e-3\nn: 2_000\nno: no\n1e3: 2026-01-02\nnull: &a {x: 1}\nb: {<<: *a, y: 010}"
    assert parse_yaml(text) == {
        "lr": 0.001,
        "n": 2000,
        "no": "no",
        "1e3": "2026-01-02",
        "null": {"x": 1},
        "b": {"x": 1, "y": 10},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the policy is empty"),
        ("{wieghts: gf16}", "did you mean 'weights'"),
        ("[gf16, {compute: bf61}]", "rule 2: compute: unknown format 'bf61'; did you mean 'bf16'"),
        ("{matmul: gf16, rounding: up}", "rounding belongs inside a role"),
        ("{format: gf16, bias: 3}", "bias cannot change a named format"),
        ("{exp_bits: 6}", "both exp_bits and man_bits"),
        ("{layers: head}", "no format is given"),
        ("{matmul: }", "matmul: expected a format's name"),
        ("{per_block: gf16}", "takes a list"),
        ("formats: {mine: fp16, Mine: bf16}\npolicy: mine", "already has a meaning"),
        ("schema: 2\npolicy: gf16", "upgrade gfjax"),
        ("matmul: gf16\nmatmul: bf16", "line 2: the key 'matmul' appears twice"),
        ("matmul:\n\tformat: gf16", "line 2: .*tab"),
        ("layers: *.mlp", "put quotes around a glob"),
        ("policy.yaml", "includes itself"),
        ("&a [*a]", "an alias holds itself"),
        ("!!python/object:os.system ls", "is not supported"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"policy.yaml.*{message}"):
        load(tmp_path, text)
