"""What `from_torch` does with a module's state, arguments and outputs, and what it refuses."""

import collections
import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from tests.pytorch.architectures import assert_close, normal, torch, transformers

pytestmark = [pytest.mark.peers, pytest.mark.sample]
nn = torch.nn
X = normal(3, 4)


class Does(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def inside(part):
    return nn.Sequential(collections.OrderedDict(first=nn.Linear(4, 4), second=part))


def run(module, *args):
    apply, params = gf.from_torch(module)
    return apply(params, *args)


def test_pytorch_is_not_imported_until_a_module_is_given():
    code = "import sys, gfjax; gfjax.from_torch; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_params_are_copies_of_the_floats_in_the_state_dict_and_buffers_take_no_gradient():
    module = inside(nn.BatchNorm1d(4)).eval()
    apply, params = gf.from_torch(module)
    assert list(params) == [key for key in module.state_dict() if "num_batches" not in key]
    expected = module(torch.tensor(X))
    module.first.weight.data.zero_()
    assert_close(apply(params, X), expected)
    grads = jax.grad(lambda p: apply(p, X).sum())(params)
    assert grads["second.weight"].any() and not grads["second.running_mean"].any()


def test_a_tied_weight_is_one_parameter_and_each_use_keeps_its_modules_name():
    parts = {"table": nn.Embedding(5, 4), "head": nn.Linear(4, 5, bias=False)}
    module, ids = Does(lambda m, ids: m.head(m.table(ids)), **parts), np.array([[1, 4]])
    module.head.weight = module.table.weight
    apply, params = gf.from_torch(module)
    assert list(params) == ["table.weight"]
    assert list(gf.plan(apply, "gf16", params, ids).layers) == ["head"]
    np.testing.assert_allclose(apply({"table.weight": jnp.ones((5, 4))}, ids), 4)
    with pytest.raises(gf.GfjaxError, match=r"'head.weight', or it is tied"):
        apply({**params, "head.weight": jnp.ones((5, 4))}, ids)


def test_a_head_keeps_its_name_if_it_comes_before_its_table_or_runs_twice():
    parts = {"head": nn.Linear(4, 4), "table": nn.Embedding(4, 4)}
    module = Does(lambda m, ids: m.head(m.head(m.table(ids))), **parts)
    module.table.weight = module.head.weight
    apply, params = gf.from_torch(module)
    assert list(gf.plan(apply, "gf16", params, np.array([1, 3])).layers) == ["head", "head.reuse1"]


def test_outputs_keep_their_structure_and_python_arguments_stay_python_values():
    pair = collections.namedtuple("Pair", "low high")

    def forward(_, x, *, flip=False, extra=None):
        record = dataclasses.make_dataclass("Record", ["same", "nothing"])(x, None)
        return {"pair": pair(x.min(), x.max()), "list": [-x if flip else x, 3], "record": record}

    apply, params = gf.from_torch(Does(forward))
    found = apply(params, torch.tensor(X), flip=True)
    assert found["pair"].high == X.max() and found["list"][1] == 3
    assert (found["list"][0] == -X).all() and (apply(params, X)["list"][0] == X).all()
    assert (found["record"]["same"] == X).all() and found["record"]["nothing"] is None


def test_a_tokenizers_output_is_data_to_jit_and_to_the_passes():
    module = Does(lambda m, x: m.dense(x), dense=nn.Linear(4, 2))
    apply, params = gf.from_torch(module)
    encoded = transformers.BatchEncoding({"x": X})
    assert_close(jax.jit(apply)(params, encoded), module(torch.tensor(X)))
    precision = gf.Precision(weights=gf.Quantizer("int4", scale="channel", rounding="gptq"))
    tensors = transformers.BatchEncoding({"x": torch.tensor(X)})
    results = [gf.quantize_model(apply, precision, [(params, b)])[0] for b in (tensors, {"x": X})]
    np.testing.assert_array_equal(*(each["dense.weight"] for each in results))


def test_no_gradient_passes_through_no_grad_unless_it_covers_the_whole_module():
    def partly(m, x):
        with torch.no_grad():
            x = m.first(x)
        return m.second(x)

    parts = {"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)}
    for forward, reaches_first in ((partly, False), (torch.no_grad()(partly), True)):
        apply, params = gf.from_torch(Does(forward, **parts))
        grads = jax.grad(lambda p, apply=apply: apply(p, X).sum())(params)
        assert grads["second.weight"].any() and grads["first.weight"].any() == reaches_first


def test_torch_cond_takes_the_branch_that_the_data_chooses():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.dense(x), lambda x: 2 * x, (x,))

    module = Does(forward, dense=nn.Linear(4, 4))
    apply, params = gf.from_torch(module)
    assert_close(apply(params, abs(X)), module.dense(torch.tensor(abs(X))))
    np.testing.assert_array_equal(apply(params, -abs(X)), -2 * abs(X))


def counting(m, x):
    m.calls += 1
    return x * m.calls


REFUSED = {
    "dropout": (lambda: nn.Dropout(), r"second \(Dropout\).*eval\(\)"),
    "statistics": (lambda: nn.BatchNorm1d(4), r"second \(BatchNorm1d\) changes its .*eval\(\)"),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 4), r"second.self_attn .*eval\(\)"),
    "buffer": (lambda: Does(counting, calls=nn.Buffer(torch.ones(1))), "second .*its calls"),
    "attribute": (lambda: Does(counting, calls=torch.ones(1)), "second.calls is mutated"),
    "if": (lambda: Does(lambda _, x: x if x.sum() > 0 else -x), r"second \(Does\).*torch.where"),
    "mask": (lambda: Does(lambda _, x: x[x > 0].sum()), r"second \(Does\).*torch.where"),
    "operator": (lambda: Does(lambda _, x: x.svd()[1]), r"second \(Does\).*lacks.*svd"),
    "shape": (lambda: nn.Linear(5, 2), r"cannot trace second \(Linear\)"),
    "integer": (lambda: Does(lambda _, x: x.long() * 2**40), r"second \(Does\).*jax_enable_x64"),
    "object": (lambda: Does(lambda _, x: range(2)), "returns a range"),
    "no values": (lambda: nn.Linear(4, 4, device="meta"), "second.weight has no values"),
}


@pytest.mark.parametrize(("part", "message"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_submodule_and_the_way_out(part, message):
    with pytest.raises(gf.GfjaxError, match=message):
        run(inside(part()), X)


def test_arguments_that_cannot_be_right_are_refused():
    apply, params = gf.from_torch(nn.Linear(4, 2))
    for args, message in [
        ((X,), "first argument is the dict"),
        (({"weight": params["weight"]}, X), "lacks 'bias'"),
        (({**params, "bias": jnp.ones(3)}, X), r"bias must have the shape \(2,\)"),
        ((params, np.array([2**40])), "more than JAX's 32 bits"),
    ]:
        with pytest.raises(gf.GfjaxError, match=message):
            apply(*args)
    with pytest.raises(TypeError, match=r"takes a torch.nn.Module, not function"):
        gf.from_torch(run)
