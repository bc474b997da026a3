"""A checkpoint that transformers reads. Only the classes that it has built in are run."""

import collections
import contextlib
import functools
import json
import math
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from gfjax.errors import GfjaxError, located
from gfjax.files import fingerprint, sha256_of
from gfjax.models.families import FAMILIES
from gfjax.models.pretrained import BUFFERS, AnyCheckpoint

_OTHER_TASKS = re.compile(r"For(MaskedLM|PreTraining|QuestionAnswering|\w*Classification)$")
_ANY_CONTEXT = 2**20  # of a model whose positions have no end
_BYTES = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}  # by safetensors' name for the type
_VOCABULARIES = ("vocab.json", "tokenizer.model", "spiece.model")
_WITH_VOCABULARIES = (
    *("merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json"),
)
IN_PYTHON = (
    "The commands score a model by how it predicts a text's next token. For any other, load it "
    "with transformers, and give gf.from_torch(model) and its inputs to gf.runner.search or "
    "gf.runner.sensitivity, as the manual's page on PyTorch models shows"
)
# A config may name kernels on the hub. Eager attention is the one that every family has whole.
_OWN_CODE = {
    "trust_remote_code": False,
    "attn_implementation": "eager",
    "experts_implementation": None,
}


class TorchCheckpoint(AnyCheckpoint):
    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        super().__init__(name, revision)
        with located(self.name):
            self._kind = kind = self.config.get("model_type")
            torch, transformers = _libraries(kind)
            self._folder = self.files.get("config.json").parent
            with located("config.json"):
                config = self._causal_config(transformers)
                with transformers_at_work(), torch.device("meta"):
                    empty = transformers.AutoModelForCausalLM.from_config(config, **_OWN_CODE)
                self._check_code(type(empty).__name__)
        self._parameters = empty.num_parameters()
        text = config.get_text_config(decoder=True)
        self.text_config, self.vocab = text.to_dict(), len(empty.get_input_embeddings().weight)
        longest = getattr(text, "max_position_embeddings", getattr(text, "max_seq_len", None))
        self.context = longest if longest and longest > 0 else _ANY_CONTEXT

    def _causal_config(self, transformers: Any) -> Any:
        if str(self._kind) not in transformers.CONFIG_MAPPING:
            raise GfjaxError(
                f"unknown architecture {self._kind!r}: neither gfjax nor transformers "
                f"{transformers.__version__} implements it, and no remote code is run. Upgrade "
                "transformers, or load the model yourself for gf.from_torch"
            )
        if self.config.get("quantization_config") is not None:
            raise GfjaxError("it has a quantization_config; use the model's unquantized weights")
        with transformers_at_work():
            config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        classes = list(map(str, config.architectures or ()))
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not is_causal or config.is_encoder_decoder or any(map(_OTHER_TASKS.search, classes)):
            kind = classes[0] if classes else repr(self._kind)
            raise GfjaxError(f"{kind} is no causal language model. {IN_PYTHON}")
        return config

    def _check_code(self, built_in: str) -> None:
        """Older checkpoints name the code that transformers has since taken in."""
        named = self.config.get("auto_map")
        own = named.get("AutoModelForCausalLM") if isinstance(named, dict) else None
        if own and str(own).rpartition(".")[2] != built_in:
            raise GfjaxError(
                f"auto_map names {own!r} in place of transformers' {built_in}, and no remote code "
                "is run; load the model yourself for gf.from_torch"
            )

    @property
    def parameters(self) -> int:
        return self._parameters

    @functools.cached_property
    def sha256(self) -> str:
        with located(self.name):
            weights = list(map(sha256_of, self.weight_files))
        versions = [library.__version__ for library in _libraries(self._kind)]
        return fingerprint([weights, self.config, versions])

    @property
    def stored_bytes(self) -> int:
        """Of the parameters. The files may also hold masks, and a tied table twice."""
        elements = collections.Counter[int]()
        for file in map(self.opened, self.weight_files):
            for key in file.keys():  # noqa: SIM118, for it is no dict
                tensor = file.get_slice(key)
                if tensor.get_dtype() in _BYTES and not BUFFERS.search(key):
                    elements[_BYTES[tensor.get_dtype()]] += math.prod(tensor.get_shape())
        each = sum(size * count for size, count in elements.items()) / elements.total()
        return round(each * self.parameters)

    def memory_needed(self, dtype: np.dtype, context: int) -> tuple[int, str]:
        window = 4 * context * 2 * self.vocab
        return 2 * 4 * self.parameters + window, "float32, in both PyTorch and JAX"

    def tokenizer_json(self) -> dict[str, Any]:
        """Older checkpoints have only the files from which transformers makes it."""
        if self.files.find("tokenizer.json"):
            return super().tokenizer_json()
        return self._converted_tokenizer

    @functools.cached_property
    def _converted_tokenizer(self) -> dict[str, Any]:
        if not self.files.those_of(_VOCABULARIES):
            return super().tokenizer_json()  # which says that it is missing
        self.files.those_of(_WITH_VOCABULARIES)
        with transformers_at_work():
            auto = _libraries(self._kind)[1].AutoTokenizer
            tokenizer = auto.from_pretrained(self._folder, trust_remote_code=False)
            return json.loads(tokenizer.backend_tokenizer.to_str())

    @property
    def has_tokenizer(self) -> bool:
        return any(map(self.files.has, ("tokenizer.json", *_VOCABULARIES)))

    def module(self) -> Any:
        """In float32, ready to run."""
        torch, transformers = _libraries(self._kind)
        with located(self.name):
            for path in self.weight_files:
                self.opened(path)
            with transformers_at_work():
                module, report = transformers.AutoModelForCausalLM.from_pretrained(
                    self._folder,
                    dtype=torch.float32,
                    use_safetensors=True,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # so that the report has them
                    **_OWN_CODE,
                )
            if lacking := [*report["missing_keys"], *(x[0] for x in report["mismatched_keys"])]:
                raise GfjaxError(
                    f"the weights have no {min(lacking)!r} of the shape that "
                    f"{type(module).__name__} needs, so transformers would draw it at random. "
                    f"{IN_PYTHON}"
                )
        if unused := [key for key in report["unexpected_keys"] if not BUFFERS.search(key)]:
            warnings.warn(
                f"{self.name}: {type(module).__name__} has no place for tensors such as "
                f"{min(unused)!r}, so they are left out, as in transformers",
                stacklevel=1,
            )
        return module.eval().requires_grad_(False)


def _libraries(kind: object) -> tuple[Any, Any]:
    try:
        import torch
        import transformers
    except ImportError:
        raise GfjaxError(
            f"the architecture {kind!r} is not among gfjax's own ({', '.join(FAMILIES)}), so it "
            "needs PyTorch and transformers; install gfjax with its `torch` extra: "
            "pip install '.[torch]'"
        ) from None
    return torch, transformers


@contextlib.contextmanager
def transformers_at_work() -> Iterator[None]:
    """Without its own log and bars. What it refuses becomes our error."""
    from transformers import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # a family may fail in any way that Python can
        cause = " ".join(str(error).split())[:300]
        raise GfjaxError(f"transformers fails on it ({type(error).__name__}: {cause})") from error
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
