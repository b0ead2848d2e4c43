"""What model and dataset cards share: the publisher's fields, the language metadata and template rendering."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import CardData
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from dondo.errors import DondoError
from dondo.escaping import escape_markdown
from dondo.publishing.licences import fetch_dataset_licences, resolve_licence_id, warn_of_missing_restrictions
from dondo.text.languages import get_iso_code, get_language_name

CARD_FILE = "README.md"
# No credentials or shell syntax, since the URL is published in a command. A trailing @REVISION is allowed.
_GIT_URL = re.compile(r"https://[\w.-]+(:\d+)?/[\w./@~-]+", re.ASCII)


@dataclass(frozen=True)
class PublisherInfo:
    """Card fields that the publisher supplies, because a run or a corpus does not record them."""

    licence: str | None = None
    credits: Sequence[str] = ()
    domain: str | None = None
    dondo_url: str | None = None  # The Git repository that the card's install line names.

    @classmethod
    def from_options(
        cls, licence: str | None, credits: Sequence[str], domain: str | None, dondo_url: str | None
    ) -> Self:
        """Validate the options of `dondo publish`. Raises `DondoError` if `licence` or `dondo_url` is invalid."""
        if dondo_url and not _GIT_URL.fullmatch(dondo_url := dondo_url.removeprefix("git+")):
            raise DondoError("--dondo-url must be the https:// URL of a Git repository, without credentials.")
        return cls(resolve_licence_id(licence) if licence else None, credits, domain, dondo_url)


def list_iso_codes(codes: Iterable[str]) -> list[str] | None:
    """Return the value of a card's `language` key, in which the Hub accepts only ISO 639 codes."""
    return sorted(set(filter(None, map(get_iso_code, codes)))) or None


def render_card(
    template_name: str, metadata: CardData, publisher_info: PublisherInfo, sources: Sequence[str], **values: Any
) -> str:
    """Render a README.md, and warn if its licence lacks a restriction that one of `sources` has.

    Args:
        template_name: A template in this package.
        metadata: The YAML header.
        publisher_info: Passed to the template under this name.
        sources: Hub dataset ids. The template gets a description of their licences as `licences`.
        values: The template's other variables. Every string is escaped as Markdown.
    """
    licences = fetch_dataset_licences(sources)
    warn_of_missing_restrictions(publisher_info.licence, licences)
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_escape_value,
    )
    environment.filters.update(
        name=get_language_name, literal=lambda value: _Verbatim(json.dumps(value).replace("`", r"\x60"))
    )
    body = environment.get_template(template_name).render(
        publisher_info=publisher_info,
        licences={source: ", ".join(names) or "see its card for the licence" for source, names in licences.items()},
        **values,
    )
    return f"---\n{metadata.to_yaml()}\n---\n\n{body.strip()}\n"


class _Verbatim(str):
    pass


def _escape_value(value: object) -> object:
    """Escape every template value except a `_Verbatim`, so that none is parsed as Markdown or HTML."""
    if isinstance(value, _Verbatim) or not isinstance(value, str):
        return value
    return escape_markdown(value)
