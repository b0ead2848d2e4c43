"""Parsing the YAML of recipes and text policies, without implicit typing."""

from typing import Any

import yaml

from dondo.errors import DondoError

NULL_SCALARS = ("", "~", "null", "Null", "NULL")


class _Loader(yaml.BaseLoader):
    """Leaves scalars as strings for a schema to convert: YAML 1.1 resolves `no` to false and 5e-5 to a string."""

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in NULL_SCALARS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        mapping = super().construct_mapping(node, deep)
        return mapping.pop("<<", {}) | mapping


def parse_yaml(text: str, source_name: str) -> Any:
    """Parse `text` into dicts, lists, strings and None.

    Raises:
        DondoError: The YAML is invalid or has a duplicate key. The message starts with `source_name`.
    """
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DondoError(f"{source_name}{line}: {error.problem}. Correct the YAML.") from None
    except yaml.YAMLError as error:
        raise DondoError(f"{source_name} is not YAML: {error}") from None
