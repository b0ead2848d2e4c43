"""Loading and validating a text policy, built in or from a YAML file."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any

import regex
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from dondo.errors import DondoError, format_suggestion
from dondo.files import read_text
from dondo.text.languages import resolve_language_code
from dondo.text.normalizer import UNFORMATTED_KEY, TextRules
from dondo.text.repair import is_mojibake_sequence
from dondo.yaml_parsing import parse_yaml

STANDARD_POLICY = "standard"
BUILT_IN_POLICIES = {path.stem: path for path in sorted(Path(__file__).with_name("policies").glob("*.yaml"))}


def _validate_pattern(pattern: str) -> str:
    try:
        regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"not a regular expression ({error})") from None
    return pattern


def _validate_punctuation(marks: str) -> str:
    if invalid := regex.search(r'[^\p{Terminal_Punctuation}"]', marks):
        raise ValueError(f'{invalid[0]!r} cannot be kept. List only " and marks that end a clause, such as .,?!')
    return marks


def _validate_sequence(sequence: str) -> str:
    if not is_mojibake_sequence(sequence):
        raise ValueError(f"{sequence!r} is not the mojibake of one character. List only that sequence, such as Éƒ")
    return sequence


Pattern = Annotated[str, AfterValidator(_validate_pattern)]
Folds = dict[Annotated[str, AfterValidator(str.lower)], Annotated[str, AfterValidator(str.lower)]]


class _OrthographySchema(BaseModel):
    model_config = ConfigDict(extra="forbid")

    letters: str = ""
    marks: str = ""
    folds: Folds = {}
    typed: Folds = {}
    fold_typed: bool = False
    apostrophe_ends: Pattern = ""
    apostrophe_starts: Pattern = ""
    exclude: dict[str, Pattern] = {}
    min_words: int = 0
    tone_letters: str = ""
    compatibility_forms: Pattern = ""
    replacements: dict[Pattern, str] = {}


class _PolicySchema(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, Field(pattern=r"^[\w-]+$")]
    version: int
    extends: str = STANDARD_POLICY
    keep_case: bool = False
    punctuation: Annotated[str, AfterValidator(_validate_punctuation)] = ""
    markers: list[Annotated[str, AfterValidator(str.lower)]] = []
    not_mojibake: list[Annotated[str, AfterValidator(_validate_sequence)]] = []
    shared: _OrthographySchema = _OrthographySchema()
    languages: dict[Annotated[str, AfterValidator(resolve_language_code)], _OrthographySchema] = {}


def normalize(text: str, language: str | None = None) -> str:
    """Normalize `text` under the standard policy, as training and scoring do.

    Args:
        text: A transcript.
        language: A language code or name. Without one, only the rules that all languages share apply.

    Returns:
        Lowercase NFC text without punctuation or markers.

    Raises:
        DondoError: If `language` is not a valid code or name.
    """
    return load_policy().normalize(text, language)


def load_policy(name: str = STANDARD_POLICY) -> TextRules:
    """Load a built-in policy by name, or a YAML file by path.

    Raises:
        DondoError: If the policy does not exist or is invalid, or if a file uses the name of a built-in policy.
    """
    if name in BUILT_IN_POLICIES:
        return _load_built_in(name)
    if not Path(name).is_file():
        raise DondoError(f"No text policy '{name}'. Give a YAML file or one of: {', '.join(BUILT_IN_POLICIES)}.")
    rules = _read_policy(Path(name))
    if rules.table["name"] in BUILT_IN_POLICIES:
        raise DondoError(f"{name} has the name of a built-in policy, so its scores would be mislabelled. Rename it.")
    return rules


@cache
def _load_built_in(name: str) -> TextRules:
    return _read_policy(BUILT_IN_POLICIES[name])


def _read_policy(path: Path) -> TextRules:
    try:
        policy = _PolicySchema.model_validate(parse_yaml(read_text(path), str(path)))
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"])) or "the file"
        is_unknown_key = first_error["type"] == "extra_forbidden"
        hint = (
            format_suggestion(
                str(first_error["loc"][-1]), [*_PolicySchema.model_fields, *_OrthographySchema.model_fields]
            )
            if is_unknown_key
            else ""
        )
        raise DondoError(f"{path}, {key}: {first_error['msg']}.{hint} The format is in docs/text.md.") from None
    if policy.extends not in BUILT_IN_POLICIES:
        raise DondoError(f"{path} extends '{policy.extends}'. Choose one of: {', '.join(BUILT_IN_POLICIES)}.")
    table = policy.model_dump(exclude_unset=True, exclude={"extends"})
    is_standard = path == BUILT_IN_POLICIES[STANDARD_POLICY]
    rules = TextRules(table) if is_standard else _extend_policy(_load_built_in(policy.extends), table)
    for language in (None, *rules.table["languages"]):
        folds = rules.get_orthography(language).folds
        if chained := {letter for letter in "".join(folds.values()) if ord(letter) in folds}:
            raise DondoError(f"{path} folds both to and from '{min(chained)}'. Fold directly to the final letter.")
    return rules


def _extend_policy(base: TextRules, overrides: dict[str, Any]) -> TextRules:
    rules = TextRules(_merge_tables(base.table, overrides))
    if not rules.keeps_formatting:
        return rules
    if overrides.keys() & {"markers", "shared", "languages"}:
        identity = {"name": f"{overrides['name']}-unformatted", "version": overrides["version"]}
    else:
        identity = {key: base.unformatted.table[key] for key in ("name", "version")}
    return TextRules(rules.table | {UNFORMATTED_KEY: identity})


def _merge_tables(base: Any, override: Any, key: str = "") -> Any:
    if isinstance(base, dict):
        if key == "folds":
            return {letter: base.get(letter, "") + override.get(letter, "") for letter in base | override}
        return base | {name: _merge_tables(base.get(name), value, name) for name, value in override.items()}
    return base + override if isinstance(base, list) else override
