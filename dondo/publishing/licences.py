"""Validating a licence id, and looking up the licences of the Hub datasets that a model or corpus derives from."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from huggingface_hub import DatasetCard

from dondo.errors import DondoError, format_suggestion

# The values that the Hub accepts for `license`. They are listed here so that a dry run can check one offline.
HUB_LICENCE_IDS = """
    afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
    bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5
    cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0
    cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0
    cdla-permissive-2.0 cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0
    eupl-1.1 eupl-1.2 fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 gpl-3.0 grok2-community h-research
    intel-research isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4 lppl-1.3c mit
    mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openmdw-1.0 openrail openrail++ osl-3.0 other pddl postgresql unknown
    unlicense wtfpl zlib
""".split()  # noqa: SIM905
_RESTRICTIONS = {"nc": "non-commercial", "sa": "share-alike", "nd": "no-derivatives"}  # Creative Commons terms.

log = logging.getLogger(__name__)


def resolve_licence_id(name: str) -> str:
    """Return the Hub's id for a licence, ignoring case and reading spaces as hyphens: `CC BY 4.0` is `cc-by-4.0`.

    Raises:
        DondoError: If the Hub has no such id.
    """
    if (licence := "-".join(name.lower().split())) not in HUB_LICENCE_IDS:
        raise DondoError(
            f"{name!r} is not a valid --license.{format_suggestion(licence, HUB_LICENCE_IDS)} Use a Hub licence id "
            "such as apache-2.0 or cc-by-4.0, or `other` for a licence that the Hub does not list."
        )
    return licence


def fetch_dataset_licences(sources: Iterable[str]) -> dict[str, list[str]]:
    """Return the licences that each source's card declares, or an empty list if the card has none or is unavailable.

    Args:
        sources: Hub dataset ids, each with an optional `:config`.
    """
    licences = {}
    for source in sources:
        try:
            declared = DatasetCard.load(source.partition(":")[0]).data.get("license") or []
        except Exception as error:  # The Hub client raises its own, HTTP, YAML and OS errors.
            log.warning("Cannot read the licence of %s from the Hub (%s).", source, type(error).__name__)
            declared = []
        licences[source] = list(map(str, declared if isinstance(declared, list) else [declared]))
    return licences


def warn_of_missing_restrictions(licence: str | None, source_licences: Mapping[str, Sequence[str]]) -> None:
    """Warn of each restriction that all licences of a source have, and that `licence` lacks."""
    for source, declared in source_licences.items():
        for term, restriction in _RESTRICTIONS.items():
            if declared and all(term in name.split("-") for name in declared) and term not in str(licence).split("-"):
                log.warning(
                    "%s has a %s licence, but --license (%s) has no such term. Check that its terms allow this.",
                    *(source, restriction, licence or "not set"),
                )
