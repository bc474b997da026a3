"""Each operator against PyTorch's own, at the edges where NumPy and JAX differ from it.

The cases of one test are one module, so that they share an export and a compilation.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax.pytorch.exporting import operator_for
from tests.pytorch.architectures import normal, torch

pytestmark = pytest.mark.peers
F = torch.nn.functional
EDGES = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 6, 30, -30, np.inf, -np.inf, np.nan])
WHOLE = np.array([-7, -6, -1, 0, 1, 2, 6, 7, 41])


class Cases(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, *args):
        results = {}
        for name, result in self.cases(*args).items():
            parts = result if isinstance(result, tuple) else [result]
            results |= {f"{name} [{i}]": part for i, part in enumerate(parts)}
        return results


def check(cases, *args, gradients=False):
    """`cases` gives a dict of results. Gradients are those of the first argument, case by case."""
    module = Cases(cases)
    apply, _ = gf.from_torch(module)
    tensors = [torch.tensor(x) for x in args]
    tensors[0].requires_grad_(gradients)
    expected, found = module(*tensors), apply({}, *args)
    assert found.keys() == expected.keys()
    weights = {name: normal(1, *y.shape)[0] for name, y in expected.items() if y.requires_grad}

    def slopes(x):
        def total(x, name):
            return (apply({}, x, *args[1:])[name] * weights[name]).sum()

        return {name: jax.grad(total)(x, name) for name in weights}

    for name, slope in jax.jit(slopes)(args[0]).items():
        label, y = f"the gradient of {name}", expected[name]
        found[label] = slope
        given = torch.tensor(weights[name], dtype=y.dtype)
        (expected[label],) = torch.autograd.grad(y, tensors[0], given, retain_graph=True)
    assert [name for name, y in expected.items() if not agrees(found[name], y)] == []


def agrees(found, expected):
    found, expected = np.asarray(found), expected.numpy(force=True)
    dtype = jax.dtypes.canonicalize_dtype(expected.dtype)
    if (found.shape, found.dtype) != (expected.shape, dtype):
        return False
    if expected.dtype.kind in "biu":
        return (found == expected).all()
    return np.allclose(found, expected, rtol=2e-5, atol=5e-6, equal_nan=True)


def test_every_core_operator_with_a_meaning_here_is_in_the_table_or_decomposes():
    random = {"rand", "randn", "randperm", "native_dropout"}
    sized_by_data = {"nonzero", "_local_scalar_dense"}
    mutating = {"resize_", "_native_batch_norm_legit", "atan2"}  # the last for its `out`
    schemas = [s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::")]
    packets = [getattr(torch.ops.aten, name[6:]) for name in {s.name for s in schemas}]
    every = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    core = [each for each in every if torch.Tag.core in each.tags]
    decomposed = torch.export.default_decompositions()
    lacking = {op._opname for op in core if not operator_for(op) and op not in decomposed}
    forward = {name for name in lacking if not (name.endswith("backward") or name[:4] == "sym_")}
    assert len(core) > 150
    assert forward <= random | sized_by_data | mutating


def test_functions_of_one_number_agree_at_zeros_ties_and_infinities():
    names = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1
    floor frac isinf isnan isfinite log log10 log1p log2 neg reciprocal relu round rsqrt sigmoid
    sign signbit sin sinh sqrt square tan tanh trunc nan_to_num logical_not"""

    def cases(x):
        return {name: getattr(torch, name)(x) for name in names.split()} | {
            "decimals": (x.round(decimals=1), (x * 10).round(decimals=-1)),
            "powers": (x**2, x**3.0, x**-1, x**0, x.abs() ** 0.3, 2**x),
            "clamp": (x.clamp(-1, 1), x.clamp(1, -1), x.clamp(min=x.flip(0))),
            "extremes": (x.maximum(x.flip(0)), x.minimum(x.flip(0)), x.fmax(x.flip(0))),
            "casts": (x.bool(), x[:12].long(), x[:12].to(torch.int8), (x / 3).half().float()),
        }

    check(cases, EDGES)


def test_activations_have_pytorchs_gradients_at_their_kinks():
    names = """relu relu6 elu selu celu gelu silu mish softplus softsign hardtanh hardswish
    hardsigmoid leaky_relu logsigmoid tanhshrink"""

    def cases(x):
        return {name: getattr(F, name)(x) for name in names.split()} | {
            "tanh gelu": F.gelu(x, approximate="tanh"),
            "sharp softplus": F.softplus(x, 5, 10),
            "kinks": (x.abs(), x.clamp(-1, 1), x.clamp(min=0), x[:2].norm() + x),
            "detach": x * x.detach(),
        }

    check(cases, EDGES[:12], gradients=True)


@pytest.mark.sample
def test_division_rounds_and_types_promote_as_in_pytorch():
    def cases(a, b):
        a, x, y = a[:, None], a[:, None] * 0.5, b * 0.25
        return {
            "true": (a / b, a / 2, x / y),
            "floor": (a // b, a // -2, x // y, x // 0.0, a // 2.5),
            "trunc": (a.div(b, rounding_mode="trunc"), x.div(y, rounding_mode="trunc")),
            "exact": ((a / 41).floor(), (a / 41).long(), a.div(41.0, rounding_mode="trunc")),
            "remainder": (a % b, x % y, a % -3, a.fmod(b), x.fmod(-y)),
            "powers": (a**2, a ** b.clamp(-2, 3), a**0.5),
            "promoted": (a + 0.5, a.byte() + 250, (a > 0) + (b > 0), (a > 0) * 2, a.byte() - b),
            "compared": (a > 0.5, a == 1.5, a.byte() > b, x == torch.tensor(0.5).double()),
            "alpha": (a.add(b, alpha=3), x.sub(2, alpha=0.5), 1 - a),
            "bits": (a & b, a | 3, a ^ b, ~a, ~(a > 0), a << 2, a >> 1),
            "where": (torch.where(a > 0, a, y), torch.where(a > 0, 1, 0.5)),
            "sums": ((a > 0).sum(), (a > 0).cumsum(0), a.byte().sum(), a.cumsum(0, dtype=x.dtype)),
        }

    check(cases, WHOLE, WHOLE[WHOLE != 0])


def test_reductions_take_any_axes_and_break_ties_as_pytorch_does():
    def cases(x):
        tied, one = x.round(), x[0, 0, 0]
        return {
            "sum": (x.sum(), x.sum([]), x.sum((0, -1), keepdim=True), one.sum(0), x[:0].sum(0)),
            "others": (x.mean(1), x.prod(-1), x.amax((0, 2)), x.amin(), x.max(), x.logsumexp(1)),
            "any": ((x > 1).any(), tied.any(1), (x > -1).all((0, 1)), tied.any([])),
            "spread": (x.var(), x.var(1, correction=0), x.std((0, 2)), *torch.var_mean(x, -1)),
            "norms": tuple(x.norm(p, dim=1) for p in (1, 2, 3, math.inf, -math.inf)),
            "positions": (tied.argmax(), tied.argmin(1), tied.argmax(-1, keepdim=True)),
            "first of equals": (*(x - x.frac().detach()).max(1), *tied.min(-1, keepdim=True)),
            "running": (x.cumsum(-2), x.cumprod(0), x.logcumsumexp(-1), *tied.cummax(-1)),
            "sort": (*x.sort(1), *tied.sort(descending=True, stable=True), x.argsort(0)),
            "topk": (*x.topk(2), *x.topk(1, 1, largest=False), *x.kthvalue(2)),
            "softmax": (x.softmax(1), x.log_softmax(-1), one.softmax(0)),
            "distances": (torch.cdist(x, x[:, :2] + 1), torch.cdist(x, -x, 1), F.pdist(x[0])),
            "histogram": (x.detach().histc(5), tied.detach().histc(4, -1, 2)),
        }

    check(cases, normal(2, 3, 4), gradients=True)


def test_views_slices_and_padding():
    def cases(x):
        return {
            "slices": (x[:, -2:], x[..., 1:-1:2], x[:, 2:1], x[:, -99:99], x[-1, :, -2]),
            "axes": (x.permute(-1, 0, 1), x.mT, x[:, :1].squeeze(), x.squeeze(1), x[None]),
            "copies": (x.repeat(2, 1, 2, 1), x[:1].expand(3, -1, -1), x.repeat_interleave(2, 1)),
            "moved": (x.flip(0, -1), x.roll(-2, 1), x.tril(-1), x.triu(1)),
            "joined": (torch.cat([x, torch.empty(0), x.long()], -1), torch.stack([x, x], 1)),
            "split": (*x.split(3, -1), *x.chunk(2, 1), *x.unbind(0)),
            "diagonal": (x.diagonal(1, 2, 1), x[0].diag_embed()),
            "windows": (x.unfold(1, 2, 1), x.mT.as_strided((2, 3), (1, 5), 2)),
            "patches": (F.unfold(x[None], 2, padding=1), F.fold(x[:, :2], (2, 4), (2, 1))),
            "constant": (F.pad(x, (1, -2, 0, 1), value=3), F.pixel_shuffle(x.mT[0, :, None], 2)),
            **{mode: F.pad(x, (2, 1, 1, 2), mode) for mode in ("reflect", "replicate", "circular")},
            "made": (torch.arange(5, -4, -2), torch.arange(0, 1, 0.1), torch.linspace(-1, 2, 7)),
            "filled": (torch.full((2,), 7), torch.ones_like(x), x.new_zeros(2), torch.eye(2, 3)),
        }

    check(cases, normal(2, 3, 4), gradients=True)


def test_indices_read_and_write_as_in_pytorch():
    def put(x, where, value, accumulate=False):
        return x.index_put(where, torch.as_tensor(value), accumulate)

    def cases(x, i):
        square, ends = i.view(2, 2)[None] % 3, torch.tensor([0, 1, 1])
        part = 2 * x[1:, :2, :2]
        reduced = {
            f"{how} {own}": x.scatter_reduce(1, square, part, how, include_self=own)
            for how, own in itertools.product(("sum", "mean", "amax", "amin"), (True, False))
        }
        return reduced | {
            "read": (x[:, i], x[i % 2, :, i], x[:, i[:, None], i], x.index_select(-1, i % 4)),
            "gather": (x.gather(2, square), x[:, :2].take_along_dim(square, 2)),
            "write": (put(x, (i[:1] - 1,), 5.0), put(x, (i % 2, i), x[0, 0], True)),
            "mask": (put(x, (x > 0,), 0.5), put(x, (i[:2] > 0,), x[1], True)),
            "counted mask": put(x, (x == x.amax((1, 2), True),), x[0, 0, :2]),
            "masked": (x.masked_fill(x > 0, -1e9), x.masked_scatter(x[0] > 0, 2 * x)),
            "scatter": (x.scatter(1, square[:, :1], x.detach()), x.scatter(2, square, 7)),
            "added": (
                x.scatter_add(2, square, part),
                x.index_add(2, i % 3, x),
                F.one_hot(i % 3, 4),
            ),
            "prod": x.detach().scatter_reduce(1, square, x.detach(), "prod", include_self=False),
            "embedding": F.embedding(square, x[0], padding_idx=2),
            "bags": tuple(
                F.embedding_bag(i % 3, x[0], ends, mode=m) for m in ("sum", "mean", "max")
            ),
            "search": (torch.bucketize(i, ends, right=True), torch.searchsorted(x.sort()[0], x)),
            "loss": F.cross_entropy(x[0].T, i % 3, ignore_index=0, label_smoothing=0.1),
        }

    check(cases, normal(2, 3, 4), np.array([2, -1, 0, 2]), gradients=True)


def test_writing_in_place_reaches_every_view():
    def cases(x):
        y = x * 1
        row, diagonal = y[0], y.diagonal(0, 1, 2)
        y[:, 1:, ::2] += 1
        row.mul_(2).relu_()
        y[1, -1] = 7
        diagonal.zero_()
        y[:, x[0, :, 0] > 0] = 3
        y.mT[0, 0].copy_(x[1, :, 1])
        y.detach().add_(1)
        return {"views": (y, row, diagonal)}

    check(cases, normal(2, 3, 4))


def test_matmuls_and_norms():
    def cases(x, w):
        mean, variance = w[:3, 0], w[:3, 1].exp()
        return {
            "matmul": (x @ w.T, x @ x.mT, x @ w[0], w[0] @ x.mT, x[0, 0] @ w[0]),
            "added": (
                torch.addmm(w[:, 0], x[0], w.T, beta=0.5, alpha=2),
                w[0, :3].addmv(x[0], w[0]),
            ),
            "no beta": torch.baddbmm(torch.tensor(math.nan), x, x.mT, beta=0),
            "einsum": (torch.einsum("...i, oi -> ...o", x, w), torch.einsum("bii", x[..., :3])),
            "linear": (F.linear(x, w, w[:, 0]), F.linear(x, w[0]), torch.tensordot(x, w.T, 1)),
            "bilinear": F.bilinear(x, x, w[:, :, None] * w[:, None], w[:, 0]),
            "layer": (F.layer_norm(x, (3, 4)), F.layer_norm(x, (4,), w[0], w[1], 0.1)),
            "others": (
                F.rms_norm(x, (4,), w[0]),
                F.group_norm(x.mT, 2, w[0], w[1]),
                F.normalize(x),
            ),
            "batch": (F.batch_norm(x, mean, variance, mean), F.instance_norm(x, weight=mean)),
        }

    check(cases, normal(2, 3, 4), normal(5, 4), gradients=True)


def test_attention_with_each_kind_of_mask():
    def cases(q, k):
        attend, allowed = F.scaled_dot_product_attention, k[0, 0, :, :3].T > 0
        blind = allowed & torch.tensor([[True], [False], [True]])
        return {
            "plain": (
                attend(q, k, -k),
                attend(q, k, k, scale=0.1),
                attend(q, k, k, is_causal=True),
            ),
            "masks": (attend(q, k, k, blind), attend(q, k, k, blind.float().log())),
            "grouped": attend(q, k[:, :2], k[:, 2:], enable_gqa=True),
        }

    check(cases, normal(1, 4, 3, 6), normal(1, 4, 5, 6), gradients=True)


def test_convolutions():
    def cases(x, w):
        return {
            "plain": (
                F.conv2d(x, w, w[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), 2),
                F.conv2d(x[0, :2], w),
            ),
            "same": F.conv2d(x, w[..., :2, :], padding="same", dilation=(2, 1), groups=2),
            "ranks": (
                F.conv1d(x[:, :2, 0], w[:, :, 0], stride=2),
                F.conv3d(x[None], w[:, :, None]),
            ),
            "transposed": F.conv_transpose2d(
                x, w, w[:, 0, 0, 0], (2, 3), (3, 1), (1, 2), 2, (2, 1)
            ),
        }

    check(cases, normal(2, 4, 6, 7), normal(4, 2, 3, 3), gradients=True)


def test_pooling_with_ceil_mode_and_padding():
    def cases(x):
        found = {}
        for ceil, (size, step, pad) in itertools.product((0, 1), [(3, 2, 1), (2, 2, 1), (3, 3, 0)]):
            own = {"kernel_size": size, "stride": step, "padding": pad, "ceil_mode": bool(ceil)}
            found[f"max {own}"] = F.max_pool2d(x, **own)
            found[f"mean {own}"] = tuple(
                F.avg_pool2d(x, **own, count_include_pad=counts) for counts in (True, False)
            )
        return found | {
            "indices": F.max_pool2d(x, (2, 3), 2, 1, (2, 1), True, return_indices=True),
            "ties": F.max_pool2d(x - x.frac().detach(), 2),
            "ranks": (F.max_pool1d(x[0], 2), F.max_pool3d(x, 2), F.avg_pool1d(x[0], 3, 2, 1)),
            "divisor": F.avg_pool3d(x, 2, divisor_override=3),
            "adaptive": (F.adaptive_avg_pool2d(x, (3, 11)), F.adaptive_avg_pool3d(x, (2, 2, 3))),
            "adaptive max": F.adaptive_max_pool2d(x, (3, 5), return_indices=True),
        }

    check(cases, normal(1, 3, 5, 8), gradients=True)


def test_resizing_in_every_mode():
    def cases(x):
        found = {}
        for to in ({"size": (9, 5)}, {"scale_factor": (1.7, 0.35)}, {"size": (1, 23)}):
            for mode in ("nearest", "nearest-exact", "area"):
                found[f"{mode} {to}"] = F.interpolate(x, mode=mode, **to)
            for mode, corners, smooth in itertools.product(("bilinear", "bicubic"), (0, 1), (0, 1)):
                own = {"mode": mode, "align_corners": bool(corners), "antialias": bool(smooth)}
                found[f"{own} {to}"] = F.interpolate(x, **own, **to)
        return found | {
            "linear": F.interpolate(x[0], scale_factor=2.5, mode="linear"),
            "trilinear": F.interpolate(x[None], size=(3, 4, 30), mode="trilinear"),
            "nearly the same": F.interpolate(x, scale_factor=(1.1, 2.0), mode="bilinear"),
        }

    check(cases, normal(1, 2, 6, 23))


def test_sampling_on_a_grid():
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")

    def cases(x, grid):
        settings = itertools.product(modes, paddings, (False, True))
        found = {str(each): F.grid_sample(x, grid[..., :2], *each) for each in settings}
        return found | {"volume": F.grid_sample(x[:, None], grid[:, None], align_corners=False)}

    check(cases, normal(2, 3, 4, 5), normal(2, 3, 6, 3))


def test_complex_numbers_and_fourier_transforms():
    def cases(x):
        z = torch.view_as_complex(x.view(3, 4, 2)) * torch.polar(x[:, :4].abs(), x[:, 4:])
        return {
            "parts": (torch.view_as_real(z), z.abs(), z.real, z.conj().imag, z.angle()),
            **{
                norm: (
                    torch.fft.rfft(x, norm=norm),
                    torch.fft.irfft(z, 7, norm=norm),
                    torch.fft.fft2(z, norm=norm),
                    torch.fft.ifft(z, dim=0, norm=norm),
                )
                for norm in ("forward", "backward", "ortho")
            },
        }

    check(cases, normal(3, 8))


def test_integers_from_constant_floats_are_pytorchs_own():
    def cases(x):
        distances = torch.arange(8, 300).float()
        return {"buckets": x + (torch.log(distances / 8) / math.log(16) * 8).long()}

    check(cases, np.array(0))


def test_an_index_out_of_range_gives_nan_and_not_a_neighbour():
    def cases(x, i):
        return {"rows": (F.embedding(i, x), x.index_select(0, i), x[:, 0].gather(0, i))}

    apply, _ = gf.from_torch(Cases(cases))
    for found in apply({}, normal(3, 2), np.array([3, -1])).values():
        assert jnp.isnan(found).all()
