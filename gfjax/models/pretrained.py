"""Pretrained decoders, from a local folder or the Hugging Face hub. Only data is read."""

import contextlib
import functools
import hashlib
import importlib
import io
import itertools
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gfjax.errors import GfjaxError, check_count, located
from gfjax.files import as_path, read_text, sha256_of
from gfjax.models.decoder import Decoder
from gfjax.models.families import family_of, our_tensor
from gfjax.models.memory import available
from gfjax.models.packed.reading import Packed, is_packed
from gfjax.models.packed.schemes import CONFIG_KEY
from gfjax.policy.paths import dotted
from gfjax.progress import current_progress

# Masks and rotation rates that older checkpoints store, though they follow from the config.
BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|rotary_emb\.inv_freq$")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_HALVES = ("bfloat16", "float16")
_ADAPTER = "adapter_config.json"
_SAFETENSORS = r"[^/\\:]+\.safetensors"  # a file's name, with no folder


class _UnreachableError(GfjaxError):
    """A file is not in the cache, and the hub did not say whether it exists."""


def _damaged(file: str, cause: object) -> GfjaxError:
    return GfjaxError(f"{file} is cut off or damaged ({cause}); fetch it again")


def optional_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise GfjaxError(
            f"pretrained models need {name}; install gfjax with its `hf` extra: pip install '.[hf]'"
        ) from None


@contextlib.contextmanager
def _download_bar(file: str) -> Iterator[dict[str, type]]:
    """The hub client's arguments that put its progress among a command's, if any is shown."""
    if (display := current_progress()) is None:
        yield {}
        return
    from tqdm import tqdm  # which the hub's client brings

    class Forwarded(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: object, **__: object) -> None:
            if self.total:
                advance(100 * self.n // self.total, f"{self.total / 1e6:,.0f} MB in all")

    with display.bar(f"fetching {file}", 100) as advance:
        yield {"tqdm_class": Forwarded}


class Files:
    """A checkpoint's files by name. Those on the hub are fetched when they are first asked for."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision = name, revision
        folder = as_path(name)
        self._folder = folder if folder.is_dir() else None
        is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
        if self._folder is None and (folder.exists() or not is_hub_name):
            raise GfjaxError("this is neither a folder nor a hub name, such as Qwen/Qwen3-0.6B")
        if revision is not None and self._folder is not None:
            raise GfjaxError("a folder has no revisions; leave that out, or give a hub name")
        if revision == "":
            raise GfjaxError("the revision is empty; give a branch, a tag or a commit")

    def find(self, file: str) -> Path | None:
        if self._folder is not None:
            return self._folder / file if (self._folder / file).is_file() else None
        hub = optional_module("huggingface_hub")
        try:
            with _download_bar(file) as shown:
                return Path(hub.hf_hub_download(self.name, file, revision=self._revision, **shown))
        except Exception as error:  # its errors come from several libraries
            absent = getattr(getattr(error, "response", None), "status_code", None) == 404
            if file != "config.json" and (
                absent or hub.try_to_load_from_cache(self.name, file, revision=self._revision)
            ):
                return None
            given = "the name and the revision" if self._revision else "the name"
            raise _UnreachableError(
                f"there is no such folder, and {file} could not be fetched from the Hugging Face "
                f"hub ({type(error).__name__}); check {given}, your access to it and the network"
            ) from error

    def those_of(self, files: Iterable[str]) -> dict[str, Path]:
        """The ones that exist, with a warning for those of which the hub said nothing."""
        found, unknown = dict[str, Path](), []
        for file in files:
            try:
                if path := self.find(file):
                    found[file] = path
            except _UnreachableError:
                unknown.append(file)
        if unknown:
            warnings.warn(
                f"{self.name}: the hub did not answer, so these are left out if it has them: "
                f"{', '.join(unknown)}. Repeat the command online to get them",
                stacklevel=1,
            )
        return found

    def get(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise GfjaxError(f"{file} is missing; copy or download the whole checkpoint")
        return path

    def json(self, file: str) -> dict[str, Any]:
        try:
            data = json.loads(read_text(self.get(file)))
        except (json.JSONDecodeError, RecursionError) as error:
            raise _damaged(file, error) from None
        if not isinstance(data, dict):
            raise GfjaxError(f"{file} should hold a JSON object")
        return data

    def has(self, file: str) -> bool:
        """Offline, the cache is all that there is."""
        with contextlib.suppress(_UnreachableError):
            return self.find(file) is not None
        return False

    def weights(self, named: object) -> list[Path]:
        """The safetensors files. The config's `transformers_weights` may have named one."""
        if named is None:
            named = INDEX if self.has(INDEX) and not self.has(WEIGHTS) else WEIGHTS
            if not self.find(named):
                raise GfjaxError(
                    f"there is no {WEIGHTS} or {INDEX}. Pickled weights are never loaded: "
                    "convert them to safetensors"
                )
        if not re.fullmatch(rf"{_SAFETENSORS}(\.index\.json)?", file := str(named)):
            raise GfjaxError(
                f"transformers_weights is {named!r}; it should name a .safetensors file, or a "
                ".safetensors.index.json, beside config.json"
            )
        if not file.endswith(".json"):
            return [self.get(file)]
        shards = self.json(file).get("weight_map")
        names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
        if not names or not all(re.fullmatch(_SAFETENSORS, name) for name in names):
            raise GfjaxError(f"{file} should map each tensor to a .safetensors file beside it")
        return list(map(self.get, names))


class AnyCheckpoint:
    """A language model's files. Its config is read at once, and the rest when it is needed.

    A subclass knows the architecture.
    """

    vocab: int
    context: int  # the longest
    text_config: Mapping[str, Any]  # the part of the config that is about text
    packed: Packed | None = None  # for a compressed-tensors folder

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name)
        with located(self.name):
            self.files = Files(self.name, revision)
            if self.files.has(_ADAPTER):  # which transformers would apply to the weights
                raise GfjaxError(
                    f"it holds a PEFT adapter, such as LoRA ({_ADAPTER}), which gfjax does not "
                    "apply; save the result of PEFT's merge_and_unload() to a new folder"
                )
            self.config = config = self.files.json("config.json")
            # What the config says. Only estimates of memory rely on it.
            stated = config.get("dtype") or config.get("torch_dtype")
            self.stored_dtype = jnp.dtype(stated if stated in _HALVES else "float32")

    def starts_with_bos(self, choice: bool | None) -> bool:
        """Whether a text begins with the BOS token. With no choice, the tokenizer decides."""
        if choice is not None:
            return choice
        with located(self.name):
            if self.has_tokenizer:
                return bool(self._leading)
            # Only without that file does transformers heed this one.
            settings = "tokenizer_config.json"
            stated = self.files.json(settings) if self.files.find(settings) else {}
            return bool(stated.get("add_bos_token"))

    @functools.cached_property
    def _leading(self) -> list[int]:
        """What the tokenizer puts before a text."""
        if not self.has_tokenizer:
            return []
        try:
            return _leading_tokens(self.tokenizer_json().get("post_processor") or {})
        except (LookupError, TypeError, AttributeError):
            raise _damaged("tokenizer.json", "it has a damaged post_processor") from None

    @property
    def bos(self) -> int:
        """The token that begins a text: the tokenizer's, or else that of config.json."""
        with located(self.name):
            if len(self._leading) > 1:
                raise GfjaxError(
                    f"its tokenizer starts a text with the tokens {self._leading}, and gfjax adds "
                    "one at most; give `bos=False`, or set data.bos to false"
                )
            token = self._leading[0] if self._leading else self.text_config.get("bos_token_id")
            if token is None:
                raise GfjaxError("config.json names no bos_token_id; leave `bos=` or data.bos out")
            return check_count("bos_token_id", token, 0, self.vocab - 1)

    @property
    def eos(self) -> int | None:
        """The token that ends a text. Chat models list it first, before those that end a turn."""
        given = self.text_config.get("eos_token_id", self.config.get("eos_token_id"))
        first = next(iter(given), None) if isinstance(given, list) else given
        if first is None:
            return None
        with located(f"{self.name}: config.json"):
            return check_count("eos_token_id", first, 0, self.vocab - 1)

    @property
    def parameters(self) -> int:
        raise NotImplementedError

    @functools.cached_property
    def sha256(self) -> str:
        """Of the weights, and of all else that decides what the model computes."""
        raise NotImplementedError

    @functools.cached_property
    def weight_files(self) -> list[Path]:
        return self.files.weights(self.config.get("transformers_weights"))

    @staticmethod
    def opened(path: Path) -> Any:
        safetensors = optional_module("safetensors")
        try:
            return safetensors.safe_open(path, framework="np")
        except (safetensors.SafetensorError, OSError) as error:
            raise _damaged(path.name, error) from None

    def memory_needed(self, dtype: np.dtype, context: int) -> tuple[int, str]:
        """The bytes for the weights and for one window, and how the weights are held."""
        raise NotImplementedError

    def check_memory(self, dtype: np.dtype, context: int = 0) -> None:
        """No weight is fetched for it."""
        (needed, held), limit = self.memory_needed(dtype, context), available()
        if needed > limit:
            shorter = f", or lower `context=` from {context:,}" if context else ""
            raise GfjaxError(
                f"{self.name} needs about {needed / 1e9:,.1f} GB of memory or more, for "
                f"{self.parameters:,} parameters in {held}. The device has {limit / 1e9:,.1f} GB. "
                f"Choose a smaller model{shorter}"
            )

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.files.find("tokenizer.json"))

    def tokenizer_json(self) -> dict[str, Any]:
        return self.files.json("tokenizer.json")

    @property
    def tokenizer_sha256(self) -> str:
        with located(self.name):
            return sha256_of(self.files.get("tokenizer.json"))

    @functools.cached_property
    def _tokenizer(self) -> Any:
        with located(self.name):
            tokenizers = optional_module("tokenizers")
            # Taken out here, since the library's versions have different ways to turn them off.
            whole = self.tokenizer_json() | {"truncation": None, "padding": None}
            try:
                tokenizer = tokenizers.Tokenizer.from_str(json.dumps(whole))
                # From version 1.0 on, only a compiled one encodes.
                return tokenizer if hasattr(tokenizer, "encode") else tokenizer.compile()
            except Exception as error:  # the library raises nothing narrower
                raise _damaged("tokenizer.json", error) from None

    def tokenize(self, text: str) -> np.ndarray:
        return self._known(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def tokens_with_places(self, text: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, and the characters at which each starts and ends."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        starts, ends = np.reshape(encoding.offsets, (-1, 2)).T
        return self._known(encoding.ids), starts, ends

    def _known(self, ids: list[int]) -> np.ndarray:
        tokens = np.array(ids, np.int32)
        if tokens.max(initial=0) >= self.vocab:
            raise GfjaxError(
                f"{self.name}: its tokenizer gives the token {tokens.max()}, and the model has "
                f"{self.vocab}; they do not belong together"
            )
        return tokens

    def prompt(self, text: str, bos: bool | None = None) -> np.ndarray:
        """The text's tokens, after the BOS token if one is due and the text has not spelt it."""
        tokens = self.tokenize(text)
        if self.starts_with_bos(bos) and self.bos not in tokens[:1]:
            return np.insert(tokens, 0, self.bos)
        return tokens

    def text_of(self, tokens: np.ndarray) -> str:
        return self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False)


class Checkpoint(AnyCheckpoint):
    """Of a family that our decoder has."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        super().__init__(name, revision)
        packing = self.config.pop(CONFIG_KEY) if is_packed(self.config) else None
        with located(self.name), located("config.json"):
            self.family = family_of(self.config)
            self.text_config = self.family.text_config(self.config)
            self.decoder_config = self.family.read_config(self.text_config)
            self.abstract = nnx.eval_shape(lambda: Decoder(self.decoder_config, nnx.Rngs(0)))
            if packing:
                self.packed = Packed(packing, self.family, self.decoder_config, self._checked_files)
                self.stored_dtype = jnp.dtype("float32")  # once it is unpacked
        self.vocab, self.context = self.decoder_config.vocab, self.decoder_config.context

    @property
    def parameters(self) -> int:
        return sum(math.prod(x.shape) for x in jax.tree.leaves(self.abstract))

    @functools.cached_property
    def sha256(self) -> str:
        """Of the weights and the decoder's sizes and options. Stored ids depend on it."""
        with located(self.name):
            parts = [sha256_of(path) for path in self.weight_files]
            parts += [self.packed.sha256] if self.packed else []
        return hashlib.sha256(repr((parts, self.decoder_config.identity())).encode()).hexdigest()

    def _checked_files(self) -> list[Path]:
        for path in self.weight_files:
            self.opened(path)
        return self.weight_files

    def _readers(self) -> dict[str, Callable[[], np.ndarray]]:
        """For each tensor, by its name without the family's prefix, a function that reads it."""
        readers: dict[str, Callable[[], np.ndarray]] = {}
        for path in self.weight_files:
            file = self.opened(path)
            for key in file.keys():  # noqa: SIM118, for it is no dict
                if (name := self.family.tensor_name(key)) and not BUFFERS.search(key):
                    readers[name] = functools.partial(_read, file, key)
        return self.packed.unpacking(readers) if self.packed else readers

    def memory_needed(self, dtype: np.dtype, context: int) -> tuple[int, str]:
        config = self.decoder_config
        window = 4 * context * (2 * config.vocab + config.heads * context)
        # Weights of 16 bits are widened as they are used, and the head is commonly the largest.
        widened = 4 * config.vocab * config.width if dtype.itemsize < 4 else 0
        return dtype.itemsize * self.parameters + widened + window, str(dtype)

    def model(self, *, as_stored: bool = False) -> Decoder:
        """In float32. `as_stored` leaves weights of 16 bits so, to be `widened` for each use."""
        self.check_memory(self.stored_dtype if as_stored else jnp.dtype("float32"))
        graph, shapes = nnx.split(self.abstract)
        with located(self.name):
            readers = self._readers()
            embed, head = (f"{self.family.names[layer][0]}.weight" for layer in ("embed", "head"))
            if self.decoder_config.tied and head in readers and embed not in readers:
                readers[embed] = readers.pop(head)  # a tied pair is stored under either name
            unread = set(readers)

            def read(name: str) -> np.ndarray:
                if name not in readers:
                    raise GfjaxError(
                        f"the weights have no tensor {name!r}, which config.json calls for"
                    )
                unread.discard(name)
                return readers[name]()

            def load(path: tuple[object, ...], variable: nnx.Variable) -> nnx.Variable:
                try:
                    x = our_tensor(self.family, self.decoder_config, dotted(path), read)
                except GfjaxError:
                    raise
                except ValueError:  # its parts do not fit together
                    x = np.empty(0)
                if x.shape != variable.shape:
                    raise GfjaxError(
                        f"config.json gives {dotted(path)} the shape {variable.shape}, which the "
                        "weights do not have; they belong to another model"
                    )
                kept = x.dtype if as_stored and x.dtype.name in _HALVES else np.float32
                return variable.replace(jnp.asarray(np.ascontiguousarray(x, kept)))

            model = nnx.merge(graph, nnx.map_state(load, shapes))
            table = model.embed.embedding[...]
            if head in unread and not np.array_equal(read(head).astype("f"), table.astype("f")):
                raise GfjaxError("config.json ties the head to the embedding, but the two differ")
            if ignored := {name for name in unread if name.endswith(self.family.ignored)}:
                warnings.warn(
                    f"{self.name}: this family has no place for tensors such as {min(ignored)!r}, "
                    "so they are left out, as in transformers",
                    stacklevel=3,
                )
            if unread := unread - ignored:
                raise GfjaxError(
                    f"the weights hold {min(unread)!r}, for which the architecture in config.json "
                    "has no place; gfjax does not implement this variant"
                )
        return model


def _leading_tokens(processor: dict[str, Any]) -> list[int]:
    """The tokens that a post-processor of tokenizer.json puts before a text."""
    if "processors" in processor:  # each wraps the result of those before it
        return [token for each in processor["processors"][::-1] for token in _leading_tokens(each)]
    if "cls" in processor:  # BERT's and RoBERTa's
        return [processor["cls"][1]]
    pieces = itertools.takewhile(lambda piece: "Sequence" not in piece, processor.get("single", []))
    names = [piece["SpecialToken"]["id"] for piece in pieces]
    return [token for name in names for token in processor["special_tokens"][name]["ids"]]


def _read(file: Any, key: str) -> np.ndarray:
    dtype = file.get_slice(key).get_dtype()
    if dtype not in ("F32", "F16", "BF16", "F64"):
        raise GfjaxError(f"tensor {key!r} is {dtype}; use the model's unquantized weights")
    return file.get_tensor(key)


def load_pretrained(name: str | os.PathLike[str]) -> Decoder:
    """A pretrained decoder in float32, built of `gf.nn` layers that are named as ours are.

    Args:
        name: A local folder or a Hugging Face name, of the family Llama, Mistral, Qwen2, Qwen3,
            Gemma 2, Gemma 3 (text), Phi-3, OLMo 2, SmolLM3, GPT-NeoX or GPT-2. It needs
            safetensors, and gfjax's `hf` extra.

    Returns:
        A module from tokens [batch, time] to logits, ready for `gf.nn.set_policy`.

    >>> model = gf.models.load_pretrained("tests/promises/schema-1/tiny")  # a Llama of 40 tokens
    >>> len(model.blocks), model.embed.embedding.shape
    (2, (40, 16))
    """
    return Checkpoint(name).model()


def tokenize(name: str | os.PathLike[str], text: str, *, prompt: bool = False) -> np.ndarray:
    """The tokens that a pretrained model's own tokenizer makes of a text.

    Args:
        name: A local folder or a Hugging Face name, as for `load_pretrained`.
        text: The text to tokenize, whole: it is neither truncated nor padded.
        prompt: Whether the text begins the model's input. It then starts with the BOS token, if
            the tokenizer adds one. Otherwise no special token is added.

    Returns:
        A vector of int32 tokens.

    >>> gf.models.tokenize("tests/promises/schema-1/tiny", "w3 w4 w3").tolist()
    [3, 4, 3]
    >>> gf.models.tokenize("tests/promises/schema-1/tiny", "w3 w4 w3", prompt=True).tolist()
    [39, 3, 4, 3]
    """
    checkpoint = Checkpoint(name)
    return checkpoint.prompt(text) if prompt else checkpoint.tokenize(text)
