"""Hugging Face's families: for each, its config as a `DecoderConfig` and its tensors by our names.

A new family is an entry in `FAMILIES`. For a relative of Llama, a `Relative` says how it differs;
any other has a function that reads its config.json.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from gfjax.errors import GfjaxError, check_count, located
from gfjax.models.decoder import DecoderConfig
from gfjax.models.positions import Rope

Config = Mapping[str, Any]
Read = Callable[[str], np.ndarray]
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "gelu": "gelu_erf",
    "relu": "relu",
}
# Options that would change the result, and the values at which they do not.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "quantization_config": (None,),
    "rope_interleaved": (None, False),
    "add_cross_attention": (None, False),
    "scale_attn_weights": (None, True),
    "scale_attn_by_inverse_layer_idx": (None, False),
    "is_causal": (None, True),
    "use_bidirectional_attention": (None, False),
    "per_layer_config": (None, {}),
    "configuration_files": (None,),
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_ORIGINAL = "original_max_position_embeddings"
# Each kind of RoPE, and the keys that it adds.
_ROPE_KEYS: dict[str, set[str]] = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
    "longrope": {"short_factor", "long_factor", "factor", "attention_factor", _ORIGINAL},
}
# Microsoft's checkpoints name the code that transformers has since taken in, and runs by default.
# A copy of one puts the repository of that code first.
_PHI3_CODE = re.compile(r"(.+--)?(configuration|modeling)_phi3\.Phi3(Config|Model|For\w+)")
# In GPT-2's config these keys override its own.
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def _not_implemented(key: str, value: object) -> GfjaxError:
    return GfjaxError(f"{key} is {value!r}, which gfjax does not implement; choose another model")


def _size(config: Config, key: str, default: int | None = None) -> int:
    return check_count(key, default if config.get(key) is None else config[key])


def _positive(config: Config, key: str, default: float | None = None) -> float:
    value = config.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < np.inf:
        raise GfjaxError(f"{key} must be a positive number; got {value!r}")
    return float(value)


def _for_each_block(config: Config, key: str, allowed: tuple[object, ...]) -> list[Any] | None:
    given, blocks = config.get(key), _size(config, "num_hidden_layers")
    if given is not None and (not isinstance(given, list) or len(given) < blocks):
        raise GfjaxError(f"{key} should have an entry for each of {blocks} blocks; got {given!r}")
    for entry in given or ():
        if entry not in allowed:
            raise _not_implemented(f"an entry of {key}", entry)
    return given and given[:blocks]


def _activation(config: Config, key: str, default: str) -> str:
    name = config.get(key, default)
    if str(name) not in _ACTIVATIONS:
        raise _not_implemented(key, name)
    return _ACTIVATIONS[name]


class _Rotation(NamedTuple):
    rope: Rope
    rotary: float
    context: int | None = None  # the longest sequence for which it holds


def _rotation(
    config: Config,
    base_key: str = "rope_theta",
    rotary_key: str = "partial_rotary_factor",
    rotary: float = 1.0,
    kinds: tuple[str, ...] = ("default", "linear", "llama3"),
) -> _Rotation:
    """Newer configs keep under `rope_parameters` what older ones keep at the top, by these keys.

    As in transformers, `rope_scaling` replaces all of `rope_parameters`, and both beat the top.
    """
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key) or {}
    kind = isinstance(given, dict) and given.get("rope_type", given.get("type", "default"))
    understood = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
    if kind not in kinds or given.keys() - understood - _ROPE_KEYS[kind]:
        raise _not_implemented(key, given)
    at_top = "rope_theta" not in given
    base = _positive(config, base_key, 1e4) if at_top else _positive(given, "rope_theta")
    rotary = _positive(given, "partial_rotary_factor", _positive(config, rotary_key, rotary))
    if kind == "default":
        return _Rotation(Rope(base), rotary)
    with located(key):
        if kind == "linear":
            return _Rotation(Rope(base, _positive(given, "factor")), rotary)
        longest = _sizes(config)["context"]
        original = _size(config if _ORIGINAL in config else given, _ORIGINAL, longest)
        if kind == "longrope":
            return _Rotation(_long_rope(given, base, original, longest), rotary, original)
        low, high = (_positive(given, f"{end}_freq_factor") for end in ("low", "high"))
        if high <= low:
            raise GfjaxError(f"high_freq_factor must be above low_freq_factor, {low}; got {high}")
        return _Rotation(Rope(base, _positive(given, "factor"), (low, high, original)), rotary)


def _long_rope(given: Config, base: float, original: int, longest: int) -> Rope:
    """Within the original context. One token more would change the angles of all before it."""
    factors = given.get("short_factor")
    if not isinstance(factors, list):
        raise GfjaxError(f"short_factor should be a list of numbers; got {factors!r}")
    stated = {key: value for key, value in given.items() if value is not None}
    growth = max(_positive(stated, "factor", longest / original), 1)
    usual = round(math.sqrt(1 + math.log(growth, max(original, 2))), 12)  # alike on every machine
    slowing = tuple(_positive({"short_factor": each}, "short_factor") for each in factors)
    return Rope(base, slowing, gain=_positive(stated, "attention_factor", usual))


def _sizes(config: Config) -> dict[str, Any]:
    return {
        "vocab": _size(config, "vocab_size"),
        "layers": _size(config, "num_hidden_layers"),
        "width": _size(config, "hidden_size"),
        "heads": _size(config, "num_attention_heads"),
        "hidden": _size(config, "intermediate_size"),
        "context": _size(config, "max_position_embeddings", 2048),
        "tied": bool(config.get("tie_word_embeddings")),
    }


def _smollm3_turns(config: Config, block: int) -> bool:
    """Whether the block has RoPE, which is what a 1 in `no_rope_layers` means."""
    if given := _for_each_block(config, "no_rope_layers", (0, 1)):
        return bool(given[block])
    return (block + 1) % _size(config, "no_rope_layer_interval", 4) > 0


def _smollm3_rope(config: Config, block: int, slides: bool) -> _Rotation:
    turning = _rotation(config)
    still = turning._replace(rope=Rope(turning.rope.base, math.inf))
    return turning if _smollm3_turns(config, block) else still


def _gemma3_rope(config: Config, block: int, slides: bool) -> _Rotation:
    """Blocks with a window have a RoPE of their own, which `rope_scaling` leaves alone."""
    given, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if not isinstance(given, dict) or given.keys() - {_SLIDING, _FULL}:
        raise _not_implemented("rope_parameters", given)
    local, full = (given.get(kind) or {"rope_type": "default"} for kind in (_SLIDING, _FULL))
    if not isinstance(scaling, dict) or not isinstance(full, dict):
        raise _not_implemented("rope_scaling", scaling)
    # With a RoPE for each kind of block, transformers takes no original context from the top.
    top = {key: value for key, value in config.items() if key not in ("rope_scaling", _ORIGINAL)}
    if slides:
        return _rotation(top | {"rope_parameters": local}, "rope_local_base_freq")
    return _rotation(top | {"rope_parameters": full | scaling})


def _qwen_slides(config: Config, block: int) -> bool:
    return block >= check_count("max_window_layers", config.get("max_window_layers", 28), least=0)


def _gemma_options(config: Config) -> dict[str, Any]:
    caps = {"score_cap": "attn_logit_softcapping", "logit_cap": "final_logit_softcapping"}
    return {
        "norm": "offset_rms",
        "post_norm": True,
        "activation": _activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        "embed_scale": math.sqrt(_size(config, "hidden_size")),
        "score_scale": 1 / math.sqrt(_positive(config, "query_pre_attn_scalar", 256)),
    } | {ours: _positive(config, key) for ours, key in caps.items() if config.get(key) is not None}


def _gemma3_text(config: Config) -> Config:
    """The Hub's configs leave out even sizes, where they are transformers' defaults."""
    text = config.get("text_config")
    if not isinstance(text, dict) or text.get("model_type", "gemma3_text") != "gemma3_text":
        raise _not_implemented("text_config", text)
    if (cap := text.get("final_logit_softcapping")) is not None:  # transformers would ignore it
        raise _not_implemented("final_logit_softcapping", cap)
    text = {"vocab_size": 262208, "num_attention_heads": 8, "bos_token_id": 2} | text
    text |= {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
    _check_options(text)
    return text


def _check_options(config: Config) -> None:
    for key, supported in _SUPPORTED_VALUES.items():
        if config.get(key) not in supported:
            raise _not_implemented(key, config[key])
    code = config.get("auto_map")
    if config.get("model_type") == "phi3" and isinstance(code, dict):
        names = (str(name) for key, name in code.items() if key != "AutoTokenizer")
        if all(map(_PHI3_CODE.fullmatch, names)):
            return
    if code is not None:
        raise _not_implemented("auto_map", code)


@dataclasses.dataclass(frozen=True)
class Relative:
    """How a family differs from Llama."""

    defaults: Config = dataclasses.field(default_factory=dict)  # for keys that are left out
    options: Callable[[Config], dict[str, Any]] = lambda _: {}  # fields of `DecoderConfig`
    # Where it may have a bias, and the key that asks for it. With no key it always has.
    biases: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    # Whether a block has the window, unless `layer_types` says. None if the family has no window.
    slides: Callable[[Config, int], bool] | None = None
    window_switch: bool = False  # its window needs `use_sliding_window`
    # The RoPE of a block, by its number and whether it has the window.
    rotation: Callable[[Config, int, bool], _Rotation] = lambda config, *_: _rotation(config)
    partial_rotary: bool = False
    refuses: tuple[str, ...] = ()  # keys that transformers would ignore

    def __call__(self, config: Config) -> DecoderConfig:
        config = {**self.defaults, **config}
        for key in self.refuses:
            if config.get(key) is not None:
                raise _not_implemented(key, config[key])
        sizes = _sizes(config)
        windows = tuple(self._window(config, block) for block in range(sizes["layers"]))
        head_size = _size(config, "head_dim", sizes["width"] // sizes["heads"])
        rotations = [self.rotation(config, i, bool(window)) for i, window in enumerate(windows)]
        first, ropes = rotations[0], tuple(each.rope for each in rotations)
        for each in rotations:
            if each.rotary != 1 and not self.partial_rotary:
                raise _not_implemented("partial_rotary_factor", each.rotary)
        pairs = int(head_size * first.rotary) // 2
        if isinstance(first.rope.factor, tuple) and len(first.rope.factor) != pairs:
            raise GfjaxError(f"short_factor should have a number for each of RoPE's {pairs} pairs")
        sizes["context"] = min(sizes["context"], first.context or sizes["context"])
        biases = [at for at, key in self.biases.items() if not key or config.get(key)]
        options: dict[str, Any] = {
            "rotary": first.rotary,
            "rope_base": first.rope.base,
            "ropes": () if set(ropes) == {Rope(first.rope.base)} else ropes,
            "windows": windows if any(windows) else (),
            "kv_heads": _size(config, "num_key_value_heads", sizes["heads"]),
            "head_size": head_size,
            "norm": "rms",
            "epsilon": _positive(config, "rms_norm_eps", 1e-6),
            "gated": True,
            "biases": frozenset(biases),
        } | self.options(config)
        if "activation" not in options:
            options["activation"] = _activation(config, "hidden_act", "silu")
        return DecoderConfig(**sizes, **options)

    def _window(self, config: Config, block: int) -> int | None:
        if (switch := config.get("use_sliding_window")) and not self.window_switch:
            raise _not_implemented("use_sliding_window", switch)
        window = config.get("sliding_window") if switch or not self.window_switch else None
        types = _for_each_block(config, "layer_types", (_SLIDING, _FULL))
        if window is None:
            if _SLIDING in (types or ()):
                raise GfjaxError(f"layer_types has {_SLIDING!r}, but no sliding_window is in use")
            return None
        if self.slides is None:
            raise _not_implemented("sliding_window", window)
        slides = types[block] == _SLIDING if types else self.slides(config, block)
        return check_count("sliding_window", window) if slides else None


def _neox(config: Config) -> DecoderConfig:
    rope, rotary, _ = _rotation(config, "rotary_emb_base", "rotary_pct", 0.25, ("default",))
    sizes = _sizes(config)
    if config.get("head_dim") not in (None, sizes["width"] // sizes["heads"]):
        raise _not_implemented("head_dim", config["head_dim"])
    attention_biases = ["qkv", "out"] if config.get("attention_bias", True) else []
    return DecoderConfig(
        **sizes,
        rope_base=rope.base,
        rotary=rotary,
        epsilon=_positive(config, "layer_norm_eps", 1e-5),
        two_pass_variance=True,
        activation=_activation(config, "hidden_act", "gelu"),
        parallel=bool(config.get("use_parallel_residual", True)),
        biases=frozenset(["norm", "mlp", *attention_biases]),
    )


def _gpt2(config: Config) -> DecoderConfig:
    aliased = {own: config[alias] for alias, own in _GPT2_ALIASES.items() if alias in config}
    config = {**config, **aliased}
    return DecoderConfig(
        vocab=_size(config, "vocab_size"),
        layers=_size(config, "n_layer"),
        width=_size(config, "n_embd"),
        heads=_size(config, "n_head"),
        context=_size(config, "n_positions"),
        hidden=_size(config, "n_inner", 4 * _size(config, "n_embd")),
        rotary=0,
        epsilon=_positive(config, "layer_norm_epsilon", 1e-5),
        two_pass_variance=True,
        activation=_activation(config, "activation_function", "gelu_new"),
        tied=bool(config.get("tie_word_embeddings", True)),
        biases=frozenset(["norm", "qkv", "out", "mlp"]),
    )


_LLAMA_NAMES: dict[str, tuple[str, ...]] = {
    "embed": ("embed_tokens",),
    "attn.norm": ("input_layernorm",),
    "attn.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn.q_norm": ("self_attn.q_norm",),
    "attn.k_norm": ("self_attn.k_norm",),
    "attn.out": ("self_attn.o_proj",),
    "mlp.norm": ("post_attention_layernorm",),
    "mlp.gate": ("mlp.gate_proj",),
    "mlp.up": ("mlp.up_proj",),
    "mlp.down": ("mlp.down_proj",),
    "norm": ("norm",),
    "head": ("lm_head",),
}
_POST_NORM_NAMES = _LLAMA_NAMES | {
    "attn.post_norm": ("post_attention_layernorm",),
    "mlp.norm": ("pre_feedforward_layernorm",),
    "mlp.post_norm": ("post_feedforward_layernorm",),
}
_PHI3_NAMES = _LLAMA_NAMES | {
    "attn.qkv": ("self_attn.qkv_proj",),
    "mlp.gate": ("mlp.gate_up_proj",),
    "mlp.up": ("mlp.gate_up_proj",),
}
_NEOX_NAMES = {
    "embed": ("embed_in",),
    "attn.norm": ("input_layernorm",),
    "attn.qkv": ("attention.query_key_value",),
    "attn.out": ("attention.dense",),
    "mlp.norm": ("post_attention_layernorm",),
    "mlp.up": ("mlp.dense_h_to_4h",),
    "mlp.down": ("mlp.dense_4h_to_h",),
    "norm": ("final_layer_norm",),
    "head": ("embed_out",),
}
_GPT2_NAMES = {
    "embed": ("wte",),
    "positions": ("wpe",),
    "attn.norm": ("ln_1",),
    "attn.qkv": ("attn.c_attn",),
    "attn.out": ("attn.c_proj",),
    "mlp.norm": ("ln_2",),
    "mlp.up": ("mlp.c_fc",),
    "mlp.down": ("mlp.c_proj",),
    "norm": ("ln_f",),
    "head": ("lm_head",),
}


class Family(NamedTuple):
    """The defaults are Llama's."""

    read_config: Callable[[Config], DecoderConfig]
    names: Mapping[str, tuple[str, ...]] = _LLAMA_NAMES  # our layer, and theirs that it is made of
    prefix: str = "model."  # that a checkpoint with a head puts before the other names
    blocks: str = "layers"  # their name for the list of blocks
    transposed: bool = True  # they store a matmul's weight as [out, in]
    interleaved: bool = False  # their fused q, k and v alternate head by head
    ignored: tuple[str, ...] = ()  # the endings of tensors that transformers leaves out
    halves: tuple[str, ...] = ()  # two of our layers, which are the halves of one of theirs
    # For a model that also takes images: its decoder's config, and a pattern for each of what
    # precedes the decoder's names and the names of the tensors that text never reaches.
    text_config: Callable[[Config], Config] = dict
    wrapper: str = ""
    unused: str = ""
    saved_as: Config = MappingProxyType({})  # the keys that name its decoder, written alone

    def tensor_name(self, key: str) -> str | None:
        """As `names` has it. None for one that is no part of the decoder."""
        if self.unused and re.match(self.unused, key):
            return None
        return re.sub(f"^(?:{self.wrapper})", "", key).removeprefix(self.prefix)

    def names_of(self, path: str) -> tuple[str, list[str]]:
        """A parameter's layer within its block, and the tensors that it is made of."""
        *words, key = path.split(".")
        block = f"{self.blocks}.{words[1]}." if words[0] == "blocks" else ""
        layer, kind = ".".join(words[2:] if block else words), "bias" if key == "bias" else "weight"
        return layer, [f"{block}{name}.{kind}" for name in self.names[layer]]


_ATTENTION_BIAS = {"qkv": "attention_bias", "out": "attention_bias"}
_ANY_BIAS = _ATTENTION_BIAS | {"mlp": "mlp_bias"}
_MISTRAL = Relative({"sliding_window": 4096}, slides=lambda *_: True)
_QWEN2 = Relative(
    {"sliding_window": 4096}, biases={"qkv": None}, slides=_qwen_slides, window_switch=True
)
_QWEN3 = Relative(
    {"sliding_window": 4096, "head_dim": 128, "max_position_embeddings": 32768},
    options=lambda _: {"qk_norm": "head"},
    biases=_ATTENTION_BIAS,
    slides=_qwen_slides,
    window_switch=True,
)
_GEMMA = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2 = Relative(
    _GEMMA
    | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    | {"max_position_embeddings": 8192},
    options=_gemma_options,
    biases=_ATTENTION_BIAS,
    slides=lambda _, block: block % 2 == 0,
)
_GEMMA3 = Relative(
    _GEMMA | {"rope_theta": 1e6, "max_position_embeddings": 131072},
    options=lambda config: _gemma_options(config) | {"qk_norm": "head"},
    biases=_ATTENTION_BIAS,
    slides=lambda config, block: (block + 1) % _size(config, "sliding_window_pattern", 6) > 0,
    rotation=_gemma3_rope,
    refuses=("attn_logit_softcapping",),
)
_PHI3 = Relative(
    {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, _ORIGINAL: 4096},
    slides=lambda *_: True,
    rotation=lambda config, *_: _rotation(config, kinds=("default", "longrope")),
    partial_rotary=True,
    refuses=("layer_types",),
)
_OLMO2 = Relative(
    {"rms_norm_eps": 1e-5},
    options=lambda _: {"qk_norm": "all", "pre_norm": False, "post_norm": True},
    biases=_ATTENTION_BIAS,
)
_SMOLLM3 = Relative(
    {"rope_theta": 2e6, "tie_word_embeddings": True}
    | {"num_key_value_heads": 4, "max_position_embeddings": 32768},
    biases=_ANY_BIAS,
    slides=lambda config, block: not _smollm3_turns(config, block),
    window_switch=True,
    rotation=_smollm3_rope,
)
FAMILIES = {
    "llama": Family(Relative(biases=_ANY_BIAS)),
    "mistral": Family(_MISTRAL, ignored=("_proj.bias",)),
    "ministral": Family(_MISTRAL, ignored=("_proj.bias",)),  # a Mistral that has `layer_types`
    "qwen2": Family(_QWEN2),
    "qwen3": Family(_QWEN3),
    "gemma2": Family(_GEMMA2, _POST_NORM_NAMES),
    "gemma3_text": Family(_GEMMA3, _POST_NORM_NAMES),
    "gemma3": Family(
        _GEMMA3,
        _POST_NORM_NAMES,
        text_config=_gemma3_text,
        wrapper=r"(model\.)?language_model\.",
        unused=r"(model\.)?(vision_tower|multi_modal_projector)\.",
        saved_as={"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]},
    ),
    "phi3": Family(_PHI3, _PHI3_NAMES, halves=("mlp.gate", "mlp.up")),
    "olmo2": Family(_OLMO2, _POST_NORM_NAMES),
    "smollm3": Family(_SMOLLM3),
    "gpt_neox": Family(_neox, _NEOX_NAMES, "gpt_neox.", interleaved=True),
    "gpt2": Family(_gpt2, _GPT2_NAMES, "transformer.", blocks="h", transposed=False),
}


def family_of(config: Config) -> Family:
    kind = config.get("model_type")
    if str(kind) not in FAMILIES:
        # No near name is offered, since a relative's weights may load and compute something else.
        raise GfjaxError(
            f"unknown architecture {kind!r}: gfjax does not implement it. Choose a model whose "
            f"own model_type is one of {', '.join(FAMILIES)}. Any other can only be evaluated and "
            "searched, through transformers, or imported with gf.from_torch"
        )
    _check_options(config)
    return FAMILIES[str(kind)]


def our_tensor(family: Family, decoder_config: DecoderConfig, path: str, read: Read) -> np.ndarray:
    """The parameter at one of our paths, such as `blocks.0.attn.qkv.kernel`."""
    layer, names = family.names_of(path)
    parts = list(map(read, names))
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    x = np.concatenate(parts) if parts[1:] else parts[0]
    if layer in family.halves:
        x = np.split(np.atleast_1d(x), 2)[family.halves.index(layer)]
    if layer == "attn.qkv" and family.interleaved:
        x = x.reshape(decoder_config.heads, 3, -1, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
    return x.T if path.endswith(".kernel") and (family.transposed or layer == "head") else x
