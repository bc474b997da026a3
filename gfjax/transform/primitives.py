"""JAX's primitives, sorted by what the transform does with them.

One that gives floating-point results and is in no list here is reported as not reached.
"""

from jax.extend.core import JaxprEqn

from gfjax.rounding.primitives import round_learnable
from gfjax.transform.jaxprs import dtype_of, equations, is_complex, is_half, is_inexact, opened


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = _names("dot_general conv_general_dilated ragged_dot_general")
SCALED_PRODUCTS = _names("scaled_matmul_wrapper scaled_matmul scaled_dot")

SUMS_ACROSS_DEVICES = _names("psum psum_invariant psum2 reduce_scatter")

# These compute new values, which the `arithmetic` role rounds.
COMPUTE = SUMS_ACROSS_DEVICES | _names(
    """
    add add_any sub mul div rem pow integer_pow square sqrt rsqrt cbrt fma fmuladd polynomial
    one_minus_square exp exp2 expm1 exp2m1 log log2 log1p log2p1 logistic erf erfc erf_inv
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    sinpi cospi tanpi asinpi acospi atanpi atan2pi nextafter
    lgamma digamma polygamma igamma igammac igamma_grad_a zeta regularized_incomplete_beta
    bessel_i0e bessel_i1e reduce_sum reduce_prod reduce reduce_window reduce_window_sum
    cumsum cumprod cumlogsumexp scatter-add scatter-sub scatter-mul select_and_scatter_add
    """
)

# These look at floating-point values, and give booleans or indices.
COMPARE = _names("eq ne lt le gt ge eq_to lt_to le_to is_finite argmax argmin")

# These only give values another place, so a mask's entries can be followed through them.
RESHAPE = _names(
    """
    reshape transpose broadcast_in_dim squeeze slice dynamic_slice rev concatenate stack tile
    split unstack
    """
)

# These give one of their operands, element by element.
PASS = _names(
    """
    convert_element_type copy stop_gradient name checkpoint_name sharding_constraint reshard
    device_put stage mesh_cast pvary layout_constraint max min
    """
)

# These choose among values, or make them without arithmetic.
EXACT = (
    RESHAPE
    | PASS
    | _names(
        """
        select_n clamp neg abs sign floor ceil round real imag conj complex pad gather scatter
        scatter-max scatter-min dynamic_update_slice sort top_k approx_top_k cummax cummin
        reduce_max reduce_min reduce_window_max reduce_window_min select_and_gather_add
        select_and_scatter iota empty empty2 bitcast_convert_type reduce_precision
        optimization_barrier random_gamma rng_uniform pmax pmin ppermute all_gather
        all_gather_invariant all_to_all get swap new_ref freeze gfjax_round gfjax_round_cotangent
        """
    )
)
PLAIN = COMPUTE | EXACT | COMPARE


def computes(eqn: JaxprEqn) -> bool:
    """Whether an equation that is no layer's matmul gives new values, for `arithmetic` to round."""
    name = eqn.primitive.name
    if name in ("abs", "sign"):
        return is_complex(eqn.invars[0].aval)
    is_new = name in COMPUTE or name == "dot_general"
    return is_new and gives_floats(eqn)


def gives_floats(eqn: JaxprEqn) -> bool:
    return any(is_inexact(var.aval) for var in eqn.outvars)


def has_halves(eqn: JaxprEqn) -> bool:
    return any(is_half(getattr(atom.aval, "dtype", None)) for atom in (*eqn.invars, *eqn.outvars))


def is_plain(eqn: JaxprEqn) -> bool:
    """Whether a jitted function can run whole, as it would without a policy."""
    for each in equations(eqn):
        name = each.primitive.name
        is_known = name in PLAIN or name == "jit" or not gives_floats(each)
        if has_halves(each) or name in PRODUCTS or name == "name" or not is_known:
            return False
    return len(eqn.outvars) == 1


def describe(eqn: JaxprEqn) -> str:
    name = eqn.primitive.name
    if name == "gfjax_dot":
        return "a matmul that has a precision of its own"
    detail = eqn.params.get("target_name") or eqn.params.get("name")
    if name in PRODUCTS:
        detail = " by ".join(str(dtype_of(atom.aval)) for atom in eqn.invars)
    return f"{name} ({detail})" if isinstance(detail, str) else name


def is_learnable_rounding(eqn: JaxprEqn) -> bool:
    """Whether this is `gf.quantize` with an array of scales, or with widths that take gradients."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    return opened(eqn.params["call_jaxpr"])[0].debug_info.func_name == round_learnable.fun.__name__
