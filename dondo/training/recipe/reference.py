"""The Markdown reference of the recipe keys, generated from the schema."""

import json
from collections.abc import Iterator
from typing import Any

from dondo.training.recipe.schema import Recipe

INTRODUCTION = """# Recipe keys

This page is the output of `dondo recipes --keys`. [Recipes](recipes.md) explains the files and overrides."""
_BOUND_OPERATORS = {"exclusiveMinimum": ">", "minimum": ">=", "exclusiveMaximum": "<", "maximum": "<="}
_TYPE_NAMES = {"number": "float", "object": "mapping"}


def render_key_reference() -> str:
    """Return the page that `dondo recipes --keys` prints: one table for each section."""
    schema = Recipe.model_json_schema()
    top_level_fields = {name: field for name, field in schema["properties"].items() if not _find_section_name(field)}
    tables = _render_sections(schema["properties"], "", dict(schema["$defs"]))
    return "\n\n".join([INTRODUCTION, _render_table("Top-level keys", "", top_level_fields, []), *tables])


def _find_section_name(field: dict[str, Any]) -> str | None:
    """Return the schema definition of a field that is a section, an optional one or a list of them."""
    choices = field.get("anyOf") or [field.get("items", field)]
    return next((choice["$ref"].rpartition("/")[2] for choice in choices if "$ref" in choice), None)


def _render_sections(fields: dict[str, Any], prefix: str, definitions: dict[str, Any]) -> Iterator[str]:
    """Yield a table for each section, depth first. It is removed from `definitions`, so a reused one appears once."""
    for name, field in fields.items():
        if section := definitions.pop(_find_section_name(field) or "", None):
            key_prefix = f"{prefix}{name}.NAME." if "items" in field else f"{prefix}{name}."
            yield _render_table(f"`{prefix}{name}`", key_prefix, section["properties"], section.get("required", []))
            yield from _render_sections(section["properties"], key_prefix, definitions)


def _render_table(title: str, prefix: str, fields: dict[str, Any], required: list[str]) -> str:
    lines = [f"## {title}", "", "| Key | Type | Default | Description |", "|---|---|---|---|"]
    for name, field in fields.items():
        value = field.get("default")
        default = "" if value in (None, [], {}) else f"`{json.dumps(value)}`".replace('"', "")
        description = " ".join(field["description"].split())
        cells = (f"`{prefix}{name}`", _describe_type(field), "required" if name in required else default, description)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _describe_type(field: dict[str, Any]) -> str:
    return " or ".join(_iterate_alternatives(field))


def _iterate_alternatives(field: dict[str, Any]) -> Iterator[str]:
    if "anyOf" in field:
        yield from (_describe_type(choice) for choice in field["anyOf"] if choice.get("type") != "null")
    elif "$ref" in field:
        yield "section"
    elif "enum" in field or "const" in field:
        yield from (f"`{choice}`" for choice in field.get("enum") or [field["const"]])
    elif field["type"] == "array":
        container, item = ("list", field["items"]) if "items" in field else ("pair", field["prefixItems"][0])
        yield f"{container} of {_describe_type(item)}"
    else:
        name = _TYPE_NAMES.get(field["type"], field["type"])
        bounds = ", ".join(
            f"{operator} {field[bound]}" for bound, operator in _BOUND_OPERATORS.items() if bound in field
        )
        yield f"{name} ({bounds})" if bounds else name
