"""Loading YAML recipes as plain mappings, applying overrides, and validating with errors that name the key."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from dondo.errors import DondoError, format_suggestion
from dondo.files import read_text
from dondo.training.recipe.builtin import find_recipe
from dondo.yaml_parsing import NULL_SCALARS, parse_yaml

SchemaT = TypeVar("SchemaT", bound=BaseModel)

# Names from `transformers.TrainingArguments` and elsewhere, and the recipe keys suggested for them.
_SYNONYMS = {"lr": "learning_rate", "batch_size": "seconds", "output_dir": "output"}


def read_config(name_or_path: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Read a recipe or study file, merged over the files that it `extends`. None gives an empty mapping."""
    return {} if name_or_path is None else _read_with_parents(find_recipe(Path(name_or_path)))


def parse_overrides(arguments: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Split `key=value` arguments. Lists, mappings and nulls are parsed as YAML; other values stay strings."""
    for argument in arguments:
        key, separator, text = argument.partition("=")
        if not separator:
            raise DondoError(f"'{argument}' is not an override. Write key=value, such as data.train=train.jsonl.")
        is_yaml = text.startswith(("[", "{")) or text in NULL_SCALARS
        yield key, parse_yaml(text, f"The value of {key}") if is_yaml else text


def apply_overrides(
    config: Mapping[str, Any], overrides: Iterable[tuple[str, Any]], *, merge: bool = False
) -> dict[str, Any]:
    """Return a deep copy of `config` with `overrides` applied in order.

    Args:
        config: An unvalidated recipe.
        overrides: Pairs of a dotted key and its value. Stages are addressed by name or by index.
            `stages.NAME` removes that stage if its value is None, and adds one if the name is new.
        merge: Merge a mapping value into the existing section, as `extends` does, instead of replacing the section.

    Raises:
        DondoError: A key names a stage that does not exist, or descends into a scalar.
    """
    result: dict[str, Any] = _copy_as_builtins(config)
    for key, value in overrides:
        if not isinstance(key, str):
            raise DondoError(f"The override key {key!r} is not a string. Use a dotted key, such as 'data.train'.")
        _set_key(result, key, _copy_as_builtins(value), merge)
    return result


def validate_config(schema: type[SchemaT], config: Mapping[str, Any]) -> SchemaT:
    """Build `schema` from `config`, or raise a DondoError with one line for each invalid key."""
    try:
        return schema.model_validate(config)
    except ValidationError as error:
        raise DondoError("\n".join(_format_error(details, schema) for details in error.errors())) from None


def iterate_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield every dotted key of `schema`, sections included, with NAME in place of a stage's name."""
    for name, field in schema.model_fields.items():
        yield prefix + name
        for annotation in (field.annotation, *get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, BaseModel):
                yield from iterate_keys(annotation, f"{prefix}{name}.{'NAME.' if name == 'stages' else ''}")


def _read_with_parents(path: Path, visited_paths: Sequence[Path] = ()) -> dict[str, Any]:
    config = parse_yaml(read_text(path), str(path)) or {}
    if not isinstance(config, dict):
        raise DondoError(f"{path} is not a recipe, which is YAML `key: value` lines. Give data as data.train=PATH.")
    if path.resolve() in visited_paths:
        raise DondoError(f"{path} extends itself. Remove an `extends` line.")
    parent_name = config.pop("extends", None)
    if not parent_name:
        return config
    parent_path = find_recipe(Path(str(parent_name)), path.parent)
    return _merge_sections(_read_with_parents(parent_path, [*visited_paths, path.resolve()]), config)


def _merge_sections(parent: Any, child: Any) -> Any:
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    return parent | {key: _merge_sections(parent.get(key), value) for key, value in child.items()}


def _copy_as_builtins(value: Any) -> Any:
    """Deep-copy into dicts, lists and strings. Unlike `deepcopy`, this separates the nodes that share a YAML alias."""
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: _copy_as_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy_as_builtins(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _set_key(config: dict[str, Any], key: str, value: Any, merge: bool) -> None:
    *parents, leaf = key.split(".")
    node: Any = config
    for part in parents:
        index = _resolve_index(node, part, key)
        if _get_child(node, index) is None:
            node[index] = {}
        node = node[index]
    if parents == ["stages"] and isinstance(node, list):
        if value is None:
            del node[int(_resolve_index(node, leaf, key))]
            return
        if isinstance(value, dict) and not leaf.isdecimal():
            if leaf not in _list_names(node):
                _insert_stage(node, {"name": leaf} | value, key)
                return
            value = {"name": leaf} | value
    index = _resolve_index(node, leaf, key)
    node[index] = _merge_sections(_get_child(node, index), value) if merge else value


def _insert_stage(stages: list[Any], stage: dict[str, Any], key: str) -> None:
    """Insert `stage` before the one that its `before` entry names, or else at the end."""
    if "learning_rate" not in stage:
        names = _list_names(stages)
        raise DondoError(
            f"Cannot set {key}: '{stage['name']}' is not one of {', '.join(names)}, and a new stage needs a "
            f"learning_rate.{format_suggestion(stage['name'], names)}"
        )
    next_name = stage.pop("before", None)
    stages.insert(len(stages) if next_name is None else int(_resolve_index(stages, str(next_name), key)), stage)


def _list_names(items: list[Any]) -> list[str]:
    return [str(item.get("name")) if isinstance(item, dict) else str(index) for index, item in enumerate(items)]


def _get_child(node: Any, index: str | int) -> Any:
    return node.get(index) if isinstance(node, dict) else node[index]


def _resolve_index(node: Any, part: str, key: str) -> str | int:
    """Return the dictionary key or list index that `part`, one component of the dotted `key`, selects in `node`."""
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise DondoError(f"Cannot set {key}: the parent of '{part}' is a value, not a section.")
    names = _list_names(node)
    if part.isdecimal() and int(part) < len(node):
        return int(part)
    if part not in names:
        raise DondoError(
            f"Cannot set {key}: '{part}' is not one of {', '.join(names)}.{format_suggestion(part, names)}"
        )
    return names.index(part)


def _format_error(details: Any, schema: type[BaseModel]) -> str:
    key = ".".join(map(str, details["loc"]))
    if details["type"] == "extra_forbidden":
        return f"Unknown recipe key '{key}'.{_suggest_key(details['loc'], schema) or ' See `dondo recipes --keys`.'}"
    if details["type"] == "missing":
        return f"The recipe lacks {key}. Add it."
    message = details["msg"].removeprefix("Value error, ").rstrip(".")
    if details["type"] == "model_type":
        message = "Input should be a section with keys of its own"
    return f"{key}={details['input']!r}: {message}." if key else f"Recipe: {message}."


def _suggest_key(location: tuple[str | int, ...], schema: type[BaseModel]) -> str:
    """Suggest a key of the same name in another section, else a similar one in this section, else one anywhere."""
    *parents, name = map(str, location)
    keys = list(iterate_keys(schema))
    section = "".join(f"{'NAME' if part.isdecimal() else part}." for part in parents)
    siblings = [key.removeprefix(section) for key in keys if key.startswith(section)]
    keys_by_name = {key.rpartition(".")[2]: key for key in sorted(keys, key=len, reverse=True)}
    name = _SYNONYMS.get(name, name)
    if name in siblings or name in keys_by_name:
        return f" Did you mean '{name if name in siblings else keys_by_name[name]}'?"
    return format_suggestion(name, (key for key in siblings if "." not in key)) or format_suggestion(name, keys)
