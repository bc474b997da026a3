"""Tiny checkpoints in Hugging Face's layouts, and each family's forward pass in plain NumPy."""

import copy
import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from scipy import special

VOCAB, WIDTH, HEADS, HIDDEN, CONTEXT = 40, 16, 2, 24, 32
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "intermediate_size": HIDDEN,
    "max_position_embeddings": CONTEXT,
}
CONFIGS = {
    "llama": _COMMON
    | {
        "num_key_value_heads": 1,
        "rope_theta": 500.0,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-5,
    },
    "gpt_neox": _COMMON | {"rotary_pct": 0.5},
    "gpt2": {
        "vocab_size": VOCAB,
        "n_embd": WIDTH,
        "n_layer": 2,
        "n_head": HEADS,
        "n_inner": HIDDEN,
        "n_positions": CONTEXT,
    },
}
TIED_NAMES = {
    "llama": ("model.embed_tokens", "lm_head"),
    "gpt_neox": ("gpt_neox.embed_in", "embed_out"),
    "gpt2": ("wte", "lm_head"),
}
PHI3_CODE = {
    "AutoConfig": "configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
    "AutoModelForSequenceClassification": "modeling_phi3.Phi3ForSequenceClassification",
}
_NESTED = {"rope_type": "default", "rope_theta": 20.0}
# Configs that say one thing twice: the family, its changed keys, and what transformers takes.
RIVAL_KEYS = [
    (
        "gpt_neox",
        {"rotary_emb_base": 50, "rope_theta": 9, "partial_rotary_factor": 1.0},
        {"rope_base": 50, "rotary": 0.5},
    ),
    ("gpt_neox", {"rope_theta": 9}, {"rope_base": 10000}),
    (
        "gpt_neox",
        {"rotary_emb_base": 50, "rope_parameters": _NESTED | {"partial_rotary_factor": 1.0}},
        {"rope_base": 20, "rotary": 1},
    ),
    (
        "gpt_neox",
        {"rope_scaling": _NESTED, "rope_parameters": {"partial_rotary_factor": 1.0}},
        {"rope_base": 20, "rotary": 0.5},
    ),
    ("llama", {"rope_scaling": _NESTED, "rope_parameters": {"rope_theta": 9}}, {"rope_base": 20}),
    (
        "llama",
        {"rope_scaling": {"type": "default"}, "rope_parameters": _NESTED},
        {"rope_base": 500},
    ),
    ("llama", {"rope_scaling": None, "rope_parameters": _NESTED}, {"rope_base": 20}),
    ("gpt2", {"num_attention_heads": 4}, {"heads": 4}),
]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 24,  # the pairs fall above, within and below the band
}
_LONG = {"type": "longrope", "short_factor": [1.5, 3.0], "long_factor": [4.0, 9.0]}
_SWITCHED = {"use_sliding_window": True, "sliding_window": 3}
_GEMMA = {"head_dim": 12, "sliding_window": 3, "query_pre_attn_scalar": 5}
_LINEAR = {"rope_type": "linear", "factor": 4.0}
_TYPES = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
# Llama's relatives: each one's model_type, and the keys that it adds to `RELATIVE_SIZES`.
RELATIVE_SIZES = _COMMON | {"num_hidden_layers": 4, "num_key_value_heads": 1, "pad_token_id": 0}
RELATIVES = {
    "llama3": ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3}),
    "llama, linear": ("llama", {"rope_scaling": _LINEAR}),
    "mistral": ("mistral", {"sliding_window": 3}),
    "mistral, by layer": ("mistral", {"sliding_window": 3, "head_dim": 8, "layer_types": _TYPES}),
    "qwen2": ("qwen2", _SWITCHED | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"sliding_window": 3, "max_window_layers": 1}),
    "qwen3, windows": ("qwen3", _SWITCHED | {"layer_types": _TYPES, "attention_bias": True}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma2, defaults": ("gemma2", {}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"sliding_window_pattern": 3, "rope_local_base_freq": 30.0, "rope_scaling": _LINEAR},
    ),
    "gemma3, defaults": ("gemma3_text", {"num_hidden_layers": 7, "sliding_window": 3}),
    "phi3": ("phi3", {"sliding_window": 3}),
    "phi3, longrope": (
        "phi3",
        {
            "partial_rotary_factor": 0.5,
            "original_max_position_embeddings": 24,
            "rope_scaling": _LONG,
        },
    ),
    "olmo2": ("olmo2", {}),
    "olmo2, biases": ("olmo2", {"attention_bias": True, "num_key_value_heads": 2}),
    "smollm3": ("smollm3", {}),
    "smollm3, windows": ("smollm3", _SWITCHED | {"no_rope_layers": [0, 1, 0, 1], "mlp_bias": True}),
}


def relative_config(name):
    kind, changes = RELATIVES[name]
    return copy.deepcopy({"model_type": kind} | RELATIVE_SIZES | changes)


def template(*pieces):
    """A post-processor that puts these tokens around the text, which is "A"."""
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    special = {f"w{i}": {"id": f"w{i}", "ids": [i], "tokens": [f"w{i}"]} for i in range(VOCAB)}
    single = [
        first if i == "A" else {"SpecialToken": {"id": f"w{i}", "type_id": 0}} for i in pieces
    ]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [first, second],
        "special_tokens": special,
    }


def with_post_processor(folder, processor):
    """`with_post_processor(folder, template(2, "A"))` gives a checkpoint the BOS token 2."""
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | {"post_processor": processor}))
    return folder


# It would add a special token at the end, and cut a text short, if it were let.
TOKENIZER = {
    "version": "1.0",
    "truncation": {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0},
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": template("A", 39),
    "model": {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(VOCAB)}, "unk_token": "w0"},
}
TEXT = " ".join(f"w{i * i % 37}" for i in range(3000))


def _shapes(family):
    d, h = WIDTH, HIDDEN
    if family == "llama":
        block = {
            f"self_attn.{n}_proj": (size, d)
            for n, size in zip("qkvo", (d, d // 2, d // 2, d), strict=True)
        }
        block |= {"mlp.gate_proj": (h, d), "mlp.up_proj": (h, d), "mlp.down_proj": (d, h)}
        block |= {"input_layernorm": (d,), "post_attention_layernorm": (d,)}
        return "model.layers", block, {"model.embed_tokens": (VOCAB, d), "model.norm": (d,)}
    if family == "gpt_neox":
        block = {"attention.query_key_value": (3 * d, d), "attention.dense": (d, d)}
        block |= {"mlp.dense_h_to_4h": (h, d), "mlp.dense_4h_to_h": (d, h)}
        block |= {"input_layernorm": (d,), "post_attention_layernorm": (d,)}
        ends = {"gpt_neox.embed_in": (VOCAB, d), "gpt_neox.final_layer_norm": (d,)}
        return "gpt_neox.layers", block, ends | {"embed_out": (VOCAB, d)}
    block = {
        "attn.c_attn": (d, 3 * d),
        "attn.c_proj": (d, d),
        "mlp.c_fc": (d, h),
        "mlp.c_proj": (h, d),
    }
    return (
        "h",
        block | {"ln_1": (d,), "ln_2": (d,)},
        {"wte": (VOCAB, d), "wpe": (CONTEXT, d), "ln_f": (d,)},
    )


def tensors_of(family):
    stack, block, shapes = _shapes(family)
    shapes |= {f"{stack}.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = (len(shape) == 1) + 0.3 * rng.standard_normal(shape)
        if family != "llama" and (name.startswith(stack) or len(shape) == 1):
            tensors[f"{name}.bias"] = 0.2 * rng.standard_normal(shape[-(family == "gpt2")])
    dtype = {"llama": ml_dtypes.bfloat16, "gpt_neox": np.float16}.get(family, np.float32)
    return {name: x.astype(dtype) for name, x in tensors.items()}


def write_checkpoint(folder, family, tensors=None, **changes):
    """Llama's is in two shards."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = tensors or tensors_of(family)
    (folder / "config.json").write_text(
        json.dumps({"model_type": family} | CONFIGS[family] | changes)
    )
    files = {
        name: f"model-{i % 2}.safetensors" if family == "llama" else "model.safetensors"
        for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    if family == "llama":
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (folder / "text.txt").write_text(TEXT)
    return folder


def write_head_alone(folder, family):
    """A tied checkpoint that stores its table under the head's name. Gives the table."""
    (embed, head), tensors = TIED_NAMES[family], tensors_of(family)
    tensors[f"{head}.weight"] = tensors.pop(f"{embed}.weight")
    write_checkpoint(folder, family, tensors, tie_word_embeddings=True)
    return tensors[f"{head}.weight"]


def write_mistral_with_biases(folder):
    tensors = tensors_of("llama")
    tensors |= {
        name.replace("weight", "bias"): x[:, 0].copy()
        for name, x in tensors.items()
        if "_proj" in name
    }
    changes = {"sliding_window": None, "attention_bias": True, "mlp_bias": True}
    write_checkpoint(folder, "llama", tensors, model_type="mistral", **changes)


def write_gemma3(folder, **changes):
    """The relative with the most options, in bfloat16. Gives the folder and its tensors."""
    d, h, size = WIDTH, HIDDEN, _GEMMA["head_dim"]
    block = {"q_proj": (HEADS * size, d), "k_proj": (size, d), "v_proj": (size, d)}
    block |= {"o_proj": (d, HEADS * size), "q_norm": (size,), "k_norm": (size,)}
    block = {f"self_attn.{name}": shape for name, shape in block.items()}
    block |= {"mlp.gate_proj": (h, d), "mlp.up_proj": (h, d), "mlp.down_proj": (d, h)}
    for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        block[f"{name}_layernorm"] = (d,)
    shapes = {f"layers.{i}.{name}": shape for i in range(4) for name, shape in block.items()}
    shapes |= {"embed_tokens": (VOCAB, d), "norm": (d,)}
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": (0.3 * rng.standard_normal(shape)).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    config = relative_config("gemma3") | {"final_logit_softcapping": 3.0} | changes
    return write_checkpoint(folder, "gpt_neox", tensors, **config), tensors


def gemma3_logits(tensors, tokens):
    """In float64, for `write_gemma3`. Only the third block sees all that came before."""
    t = {name[6:-7]: x.astype(np.float64) for name, x in tensors.items()}
    places, size = np.arange(len(tokens)), _GEMMA["head_dim"]
    age = places[:, None] - places

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + t[name])

    def turn(x, base, factor):
        angles = places[:, None, None] / factor * base ** -(np.arange(0, size, 2) / size)
        z = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag], -1)

    x = t["embed_tokens"][tokens] * WIDTH**0.5
    for i in range(4):
        b, (window, *rope) = f"layers.{i}", (np.inf, 1e6, 4) if i == 2 else (3, 30.0, 1)
        h = norm(x, f"{b}.input_layernorm")
        q, k, v = ((h @ t[f"{b}.self_attn.{c}_proj"].T).reshape(len(x), -1, size) for c in "qkv")
        q, k = (turn(norm(y, f"{b}.self_attn.{c}_norm"), *rope) for y, c in ((q, "q"), (k, "k")))
        scores = np.einsum("qhd,kd->hqk", q, k[:, 0]) / 5**0.5
        weights = special.softmax(np.where((age >= 0) & (age < window), scores, -np.inf), -1)
        h = np.einsum("hqk,kd->qhd", weights, v[:, 0]).reshape(len(x), -1)
        x = x + norm(h @ t[f"{b}.self_attn.o_proj"].T, f"{b}.post_attention_layernorm")
        h = norm(x, f"{b}.pre_feedforward_layernorm")
        g, up = (h @ t[f"{b}.mlp.{name}_proj"].T for name in ("gate", "up"))
        h = g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * up
        x = x + norm(h @ t[f"{b}.mlp.down_proj"].T, f"{b}.post_feedforward_layernorm")
    return 3 * np.tanh(norm(x, "norm") @ t["embed_tokens"].T / 3)


def reference_logits(family, tokens, tensors=None):
    """In float64, straight from the tensors as they are stored."""
    t = {name: x.astype(np.float64) for name, x in (tensors or tensors_of(family)).items()}
    n, size = len(tokens), WIDTH // HEADS

    def linear(x, name):
        return x @ (t[f"{name}.weight"] if family == "gpt2" else t[f"{name}.weight"].T) + t.get(
            f"{name}.bias", 0
        )

    def norm(x, name):
        x = x if family == "llama" else x - x.mean(-1, keepdims=True)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * t[f"{name}.weight"] + t.get(
            f"{name}.bias", 0
        )

    def turn(x, half, base):
        angles = np.arange(n)[:, None, None] * base ** -(np.arange(half) / half)
        z = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag, x[..., 2 * half :]], -1)

    def attend(q, k, v):
        scores = np.einsum("qhd,khd->hqk", q, k) / size**0.5
        return np.einsum(
            "hqk,khd->qhd", special.softmax(np.where(np.tri(n), scores, -np.inf), -1), v
        ).reshape(n, -1)

    if family == "llama":
        x = t["model.embed_tokens.weight"][tokens]
        for b in ("model.layers.0", "model.layers.1"):
            h = norm(x, f"{b}.input_layernorm")
            q, k, v = (linear(h, f"{b}.self_attn.{c}_proj").reshape(n, -1, size) for c in "qkv")
            x = x + linear(attend(turn(q, 4, 500), turn(k, 4, 500), v), f"{b}.self_attn.o_proj")
            h = norm(x, f"{b}.post_attention_layernorm")
            gate = linear(h, f"{b}.mlp.gate_proj")
            x = x + linear(
                gate * special.expit(gate) * linear(h, f"{b}.mlp.up_proj"), f"{b}.mlp.down_proj"
            )
        return norm(x, "model.norm") @ t["model.embed_tokens.weight"].T
    if family == "gpt_neox":
        x = t["gpt_neox.embed_in.weight"][tokens]
        for b in ("gpt_neox.layers.0", "gpt_neox.layers.1"):
            fused = linear(norm(x, f"{b}.input_layernorm"), f"{b}.attention.query_key_value")
            q, k, v = np.split(fused.reshape(n, HEADS, -1), 3, -1)
            h = linear(norm(x, f"{b}.post_attention_layernorm"), f"{b}.mlp.dense_h_to_4h")
            x = x + linear(attend(turn(q, 2, 1e4), turn(k, 2, 1e4), v), f"{b}.attention.dense")
            x = x + linear(h * special.ndtr(h), f"{b}.mlp.dense_4h_to_h")
        return linear(norm(x, "gpt_neox.final_layer_norm"), "embed_out")
    x = t["wte.weight"][tokens] + t["wpe.weight"][:n]
    for b in ("h.0", "h.1"):
        q, k, v = (
            linear(norm(x, f"{b}.ln_1"), f"{b}.attn.c_attn")
            .reshape(n, 3, HEADS, size)
            .swapaxes(0, 1)
        )
        x = x + linear(attend(q, k, v), f"{b}.attn.c_proj")
        h = linear(norm(x, f"{b}.ln_2"), f"{b}.mlp.c_fc")
        x = x + linear(
            h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))), f"{b}.mlp.c_proj"
        )
    return norm(x, "ln_f") @ t["wte.weight"].T
