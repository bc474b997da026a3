"""`key=value` overrides of a config."""

from pathlib import Path
from typing import Any

from gfjax.errors import GfjaxError, located, unknown
from gfjax.files import as_path
from gfjax.policy.syntax import names_file
from gfjax.policy.yaml import parse_yaml
from gfjax.runner.config.seeds import AUTO

_TEXT_KEYS = (
    "data.path",
    "data.url",
    "data.sha256",
    "model.pretrained",
    "model.factory",
    "data.field",
)


def apply_override(config: dict[str, Any], override: str) -> None:
    """Sets a dotted key to a YAML value, in place. `null` removes the key."""
    key, equals, text = override.partition("=")
    key = key.strip()
    with located(f"override {override!r}"):
        if not equals or not text.strip() or "" in key.split("."):
            raise GfjaxError("expected key=value, as in train.steps=100")
        value = text if key in _TEXT_KEYS and text != "null" else parse_yaml(text)
        data = config.get("data")
        has_corpus = isinstance(data, dict) and (data.get("path") or data.get("url"))
        if key in ("data.path", "data.url") and value is not None and has_corpus:
            # Another corpus takes the place of the config's own, and of its checksum.
            for name in ("path", "url", "sha256"):
                config["data"].pop(name, None)
        if key == "model.pretrained" and isinstance(config.get("model"), dict):
            config["model"] = {
                k: v for k, v in config["model"].items() if k in ("context", "pretrained")
            }
        if key == "seeds":  # the keys that went with the config's own may have no meaning now
            if value != AUTO:
                config.pop("max_seeds", None)
            if isinstance(value, list):
                config.pop("first_seed", None)
        if isinstance(tune := config.get("tune"), dict) and key in tune and value is not None:
            del tune[key]  # or it would take the place of the value that was typed
            if not tune:
                del config["tune"]
        _assign(config, key.split("."), _from_working_folder(key, value), ())


def _from_working_folder(key: str, value: object) -> object:
    """Paths typed on the command line do not start from the config's folder."""
    if isinstance(value, dict):
        return {name: _from_working_folder(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [_from_working_folder(key, item) for item in value]
    if isinstance(value, str) and (
        key == "data.path"
        or (key == "model.pretrained" and Path(value).is_dir())
        or (key.startswith("arms") and names_file(value))
    ):
        return str(as_path(value).absolute())
    return value


def _assign(
    node: dict[str, object], parts: list[str], value: object, above: tuple[str, ...]
) -> None:
    # An arm's name may hold dots, so the longest key that exists wins.
    length = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in node), 1)
    name, rest = ".".join(parts[:length]), parts[length:]
    if not rest:
        if value is not None:
            node[name] = value
        elif name in node:
            del node[name]
        elif above == ("arms",):
            raise unknown("arm", name, node)
        return
    child = node.get(name)
    if above == ("arms",) and rest[0] in ("train", "policy") and child is not None:
        child = _long_form(child)
    if not isinstance(child, dict | None):
        raise GfjaxError(f"{'.'.join([*above, name])} has no keys; set it as a whole")
    node[name] = child = child or {}
    _assign(child, rest, value, (*above, name))


def _long_form(arm: object) -> dict[str, object]:
    if not isinstance(arm, dict):
        return {"policy": arm}
    rest = {key: value for key, value in arm.items() if key != "for"}
    return arm if "policy" in arm else {k: arm[k] for k in arm.keys() & {"for"}} | {"policy": rest}
