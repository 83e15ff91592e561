"""From recipes and `--set` to a config: layers of settings, merged and checked."""

import difflib
import functools
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from kgdist.config import Config
from kgdist.errors import KgdistError

PRESETS = Path(__file__).parent / "presets"

Layer = Mapping[str, Any]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted keys of nested tables, with their values."""
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def as_tree(value: Any) -> dict[str, Any]:
    """A config or section as the plain dicts and lists that a file would give."""
    return msgspec.json.decode(msgspec.json.encode(value))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = dict(flatten(old)), dict(flatten(new))
    return [
        f"{key} ({before.get(key)} -> {after.get(key)})" for key in before | after if before.get(key) != after.get(key)
    ]


@functools.cache
def _defaults() -> dict[str, Any]:
    return dict(flatten(as_tree(Config())))


def merged(base: Mapping[str, Any], layer: Layer) -> dict[str, Any]:
    tree = dict(base)
    for key, value in layer.items():
        if "." in key:
            key, rest = key.split(".", 1)
            value = {rest: value}
        below = tree.get(key)
        tree[key] = merged(below if isinstance(below, dict) else {}, value) if isinstance(value, Mapping) else value
    return tree


def _recipe_file(name: str | Path) -> Path:
    path = Path(name) if Path(name).is_file() else PRESETS / f"{name}.toml"
    if not path.is_file():
        names = ", ".join(sorted(preset.stem for preset in PRESETS.glob("*.toml")))
        raise KgdistError(f"config {name} is neither a file nor a built-in recipe ({names})")
    return path


def read_recipe(name: str | Path) -> dict[str, Any]:
    """A TOML file, or a recipe that ships with kgdist, by name."""
    try:
        return tomllib.loads((path := _recipe_file(name)).read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise KgdistError(f"{path} is not valid UTF-8 TOML: {error}") from None


def _built_in_name(recipe: str | Path) -> str:
    """By content, since launch/ links to the recipes of a clone, which need not be the installed ones."""
    content = _recipe_file(recipe).read_bytes()
    return next((preset.stem for preset in PRESETS.glob("*.toml") if preset.read_bytes() == content), "")


def parse_setting(setting: str) -> dict[str, Any]:
    """`key=value` as a layer. The value is TOML, or else plain text."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not key:
        raise KgdistError(f"--set {setting}: expected key=value")
    default = _defaults().get(key)
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text.lower() if isinstance(default, bool) else text
    if isinstance(default, str) and not isinstance(value, str):
        value = text
    return {key: [value] if isinstance(default, list) and not isinstance(value, list) else value}


def _explain(error: msgspec.ValidationError) -> str:
    problem, _, place = str(error).partition(" - at `$.")
    key = place.rstrip("`")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        key = f"{key}.{unknown[1]}".lstrip(".")
        near = difflib.get_close_matches(key, _defaults(), n=1)
        return f"unknown config key {key}" + (f"; did you mean {near[0]}?" if near else "")
    if problem.startswith("Invalid enum value") and key in _defaults():
        kind: Any = Config
        for name in key.split("."):
            kind = kind.__annotations__[name]
        problem += f"; choose from {', '.join(filter(None, kind.__args__))}"
    return f"config key {key}: {problem}"


def _with_one_length(layer: Layer) -> dict[str, Any]:
    """Of `train.steps` and `train.epochs`, the one set last says how long a run is."""
    tree = merged({}, layer)
    if isinstance(train := tree.get("train"), dict) and train.get("epochs"):
        train.setdefault("steps", None)
    return tree


def build_config(*layers: Layer) -> Config:
    """Defaults, then each layer in turn. Keys may be nested or dotted."""
    tree = functools.reduce(merged, map(_with_one_length, layers), read_recipe(PRESETS / "builtin" / "variants.toml"))
    try:
        return msgspec.convert(tree, Config, strict=False)
    except msgspec.ValidationError as error:
        raise KgdistError(_explain(error)) from None


def updated(config: Config, *layers: Layer) -> Config:
    return build_config(as_tree(config), *layers)


@dataclass(frozen=True)
class Choices:
    """What a command line says of the config."""

    recipes: Sequence[str | Path] = ()  # from --config
    overrides: Sequence[Layer] = ()  # from --set, then from flags

    def layers(self, between: Layer | None = None) -> list[Layer]:
        names = {"recipes": list(filter(None, map(_built_in_name, self.recipes)))}
        return [*map(read_recipe, self.recipes), names, between or {}, *self.overrides]

    def under(self, recipe: str) -> Self:
        """With this built-in recipe in the place of any others, and below the user's own."""
        return replace(
            self, recipes=[PRESETS / f"{recipe}.toml", *(one for one in self.recipes if not _built_in_name(one))]
        )

    @functools.cached_property
    def config(self) -> Config:
        return build_config(*self.layers())

    def typed(self, between: Layer | None = None) -> set[str]:
        """The keys whose values are the user's own, and not those of a default or a built-in recipe."""
        keys: set[str] = set()
        for recipe in self.recipes:
            own = _keys(read_recipe(recipe))
            keys = keys - own if _built_in_name(recipe) else keys | own
        return keys.union(*map(_keys, (between or {}, *self.overrides)))


def _keys(layer: Layer) -> set[str]:
    return set(dict(flatten(_with_one_length(layer))))


def continued(config: Config, stored: Layer | None, typed: Collection[str]) -> Config:
    """The config that goes on with stored work: its settings take the place of all that were not typed.

    To name other built-in recipes than it began with is to ask for other work, so then nothing yields.
    """
    if not stored or (config.recipes and stored["recipes"] not in (None, list(config.recipes))):
        return config
    kept = {key: value for key, value in flatten(stored) if key not in typed}
    return updated(config, kept, {"train.steps": config.train.steps} if "train.steps" in typed else {})


def load_config(recipes: Sequence[str | Path] = (), settings: Sequence[str] = ()) -> Config:
    """What `--config` and `--set` give."""
    return Choices(recipes, list(map(parse_setting, settings))).config
