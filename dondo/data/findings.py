"""The kinds of finding, the action that each implies, and `CheckedRow`, which carries a row's findings."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from dondo.data.audio_info import AudioInfo
from dondo.data.utterance import SPLITS, Utterance
from dondo.errors import DondoError, format_suggestion
from dondo.escaping import escape_control_characters
from dondo.text.punctuation import remove_formatting


class Action(Enum):
    UNUSABLE = "always dropped"
    DROP = "dropped"
    NOTE = "kept"


class FindingKind(NamedTuple):
    action: Action
    description: str
    remedy: str = ""  # Empty if the normalizer resolves the finding, so that the user has nothing to do.

    @property
    def explanation(self) -> str:
        return f"{self.description} {self.remedy}".strip()


_SEGMENT_REMEDY = "Segment it with `dondo align`, or with `dondo prepare --model`"

# In order of precedence: a row is dropped for the first reason that applies.
FINDING_KINDS = {
    "malformed_row": FindingKind(
        Action.UNUSABLE,
        "The row does not match the format of its file.",
        "Correct it, and quote text that contains the separator.",
    ),
    "command_entry": FindingKind(
        Action.UNUSABLE,
        "The Kaldi entry is a shell command, which is never run.",
        "Run it yourself, and list its output file in wav.scp.",
    ),
    "missing_audio": FindingKind(
        Action.UNUSABLE, "The audio file does not exist.", "Correct the path, or set --audio-root (data.audio_root)."
    ),
    "ambiguous_audio": FindingKind(
        Action.UNUSABLE,
        "Several recordings have this name.",
        "Write the full path, or set --audio-root (data.audio_root).",
    ),
    "undecodable_audio": FindingKind(
        Action.UNUSABLE, "The audio cannot be decoded.", "Copy it again, or convert it to WAV or FLAC."
    ),
    "over_limit": FindingKind(Action.UNUSABLE, "The clip is over ten minutes long.", f"{_SEGMENT_REMEDY}."),
    "missing_text": FindingKind(
        Action.UNUSABLE, "The recording has no text file.", "Add one with the same stem, or use `dondo pseudo-label`."
    ),
    "unspoken_text": FindingKind(
        Action.UNUSABLE,
        "Alignment found no speech for this part of the text.",
        "Check that the text and the recording match.",
    ),
    "untranscribed_speech": FindingKind(
        Action.UNUSABLE, "Alignment found no text for this part of the recording.", "Add the missing text."
    ),
    "unaligned": FindingKind(
        Action.UNUSABLE,
        "The text could not be aligned with enough confidence.",
        "Check that the text and the recording match, or use a better model of the language.",
    ),
    "too_short": FindingKind(
        Action.UNUSABLE,
        "The clip is under 0.2 s.",
        "Check that the file is complete, and that segment times are in seconds.",
    ),
    "silent_audio": FindingKind(
        Action.DROP, "The peak is below -60 dBFS.", "Check the recording and its channel column."
    ),
    "damaged_audio": FindingKind(
        Action.DROP,
        "Part of the audio cannot be decoded, so some of the text may not be in it.",
        "Copy the file again.",
    ),
    "wrong_duration": FindingKind(
        Action.DROP,
        "The duration differs from the manifest's; the audio may be truncated.",
        "Copy it again or, if the manifest is wrong, use --keep wrong_duration (data.keep).",
    ),
    "empty_text": FindingKind(
        Action.UNUSABLE,
        "No words are left after normalising.",
        "Add the transcript, or name its column with --column text=NAME (data.columns.text).",
    ),
    "damaged_text": FindingKind(
        Action.DROP,
        "Characters were lost in decoding, or a spreadsheet error replaced the text.",
        "Export the text from its source again, as UTF-8.",
    ),
    "question_marks": FindingKind(
        Action.DROP,
        "A ? inside or before a word: a legacy encoding has lost a letter.",
        "Export the text from its source again, as UTF-8.",
    ),
    "policy": FindingKind(
        Action.UNUSABLE,
        "The text policy excludes the row.",
        "To include it, choose another --policy (model.text_policy).",
    ),
    "typed_letters": FindingKind(
        Action.DROP, "3 or ) appears to replace ɛ or ɔ.", "Convert them with --policy informal (model.text_policy)."
    ),
    "unknown_marker": FindingKind(
        Action.DROP,
        "Text in square brackets is not a listed marker, and may not be spoken.",
        "Add it to `markers` in a custom policy or, if it is spoken, remove the brackets.",
    ),
    "digits": FindingKind(
        Action.DROP,
        "The text has digits, whose spoken form is unknown.",
        "Write the numbers as words, or use --keep digits (data.keep).",
    ),
    "foreign_script": FindingKind(
        Action.DROP,
        "Letters from a script that the language does not use.",
        "Correct the text or the language, or add them to `letters` in a custom policy.",
    ),
    "no_language": FindingKind(
        Action.DROP, "The row has no language, although other rows do.", "Fill in its language column."
    ),
    "mispaired_text": FindingKind(
        Action.DROP,
        "The transcripts of this speaker, file or range are shifted or shuffled.",
        "Correct the pairing; `dondo audit --html` plays examples.",
    ),
    "too_dense": FindingKind(
        Action.UNUSABLE,
        "The text needs more CTC frames than the audio has.",
        "Check that the audio is complete, and that the text belongs to it.",
    ),
    "speaking_rate": FindingKind(
        Action.DROP,
        "Far too much or too little text for the audio.",
        "Check that they match; `dondo align` trims a recording to its text.",
    ),
    "audio_overlap": FindingKind(
        Action.UNUSABLE,
        "The recording is also in a later split (test, then dev), which keeps it.",
        "`dondo prepare` removes this copy.",
    ),
    "conflicting_text": FindingKind(
        Action.DROP, "The same recording has different transcripts.", "Remove the rows with the wrong ones."
    ),
    "duplicate_audio": FindingKind(
        Action.DROP, "The same recording and text occur earlier in the split.", "`dondo prepare` removes this copy."
    ),
    "too_long": FindingKind(
        Action.DROP,
        "The clip is longer than the maximum duration.",
        f"{_SEGMENT_REMEDY}, or raise --max-duration-s (data.max_duration_s).",
    ),
    "wrong_text": FindingKind(
        Action.DROP,
        "The model's CER on the row is over 50%, and over twice the language's median.",
        "Correct the transcript, or use --keep wrong_text.",
    ),
    "text_mismatch": FindingKind(
        Action.NOTE,
        "The model's CER on the row is over 50%.",
        "Compare the transcript with the audio; `dondo audit --html` plays examples.",
    ),
    "clipped_audio": FindingKind(
        Action.NOTE, "Over 1% of the samples are at the peak.", "Lower the input gain for new recordings."
    ),
    "low_sample_rate": FindingKind(
        Action.NOTE, "Recorded at under 16 kHz.", "Use the original recording if its sample rate is higher."
    ),
    "repaired_text": FindingKind(Action.NOTE, "UTF-8 was read as Windows-1252; the normaliser repairs it."),
    "markers": FindingKind(Action.NOTE, "Markers such as [cs] and ##, which the normaliser removes."),
    "lookalikes": FindingKind(Action.NOTE, "Homoglyphs, which the normaliser folds."),
    "stray_characters": FindingKind(
        Action.NOTE,
        "Letters outside the language's alphabet, or symbols that may be spoken.",
        "Write them as spoken, or add them to `letters` or `folds` in a custom policy.",
    ),
    "duplicate_id": FindingKind(
        Action.NOTE,
        "Another row has the same id.",
        "Make the ids unique, so that `dondo score` can match hypotheses to rows.",
    ),
    "text_overlap": FindingKind(
        Action.NOTE,
        "The sentence is also in an earlier split, which biases scores by leakage.",
        "Remove it from one of the splits.",
    ),
    "speaker_overlap": FindingKind(
        Action.NOTE,
        "The speaker is also in an earlier split: scores are same-speaker scores.",
        "Split by speaker to measure accuracy on unseen speakers.",
    ),
}


# Only these drop a dev or test row, since dropping difficult rows would bias the error rate. `dondo eval` has no
# reference for a row that the policy excludes, and a recording that is in both dev and test is scored in test.
UNSCORABLE_KINDS = (
    "malformed_row",
    "command_entry",
    "missing_audio",
    "ambiguous_audio",
    "undecodable_audio",
    "empty_text",
    "policy",
    "audio_overlap",
)


def get_drop_kinds(keep: Collection[str]) -> tuple[str, ...]:
    """Return the finding kinds that drop a row, in order of precedence, without those in `keep`.

    Raises:
        DondoError: If `keep` has a kind whose action is not `Action.DROP`.
    """
    optional = [name for name, kind in FINDING_KINDS.items() if kind.action is Action.DROP]
    for name in set(keep) - set(optional):
        raise DondoError(
            f"Cannot keep '{name}'.{format_suggestion(name, optional)} Choose from: {', '.join(optional)}."
        )
    return tuple(name for name, kind in FINDING_KINDS.items() if kind.action is not Action.NOTE and name not in keep)


def explain_dropped_rows(ledger: Iterable[Mapping[str, Any]]) -> str:
    """Return indented lines with the count, meaning, remedy and first example of each drop reason, most common first.

    Args:
        ledger: Entries from `CheckedRow.build_ledger_entry`. Those of kept rows are ignored.
    """
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for entry in ledger:
        if reason := entry["reason"]:
            counts[reason] += 1
            examples.setdefault(reason, f"{entry['source']}  {entry['detail'] or ''}".strip())
    return "\n".join(
        f"  {count} {reason}. {FINDING_KINDS[reason].explanation if reason in FINDING_KINDS else ''}".rstrip()
        + f"\n    {escape_control_characters(examples[reason])}"
        for reason, count in counts.most_common()
    )


@dataclass(slots=True)
class CheckedRow:
    """An utterance with its audio statistics, normalized text and findings."""

    utterance: Utterance
    audio_info: AudioInfo
    text: str  # Normalised.
    findings: dict[str, str] = field(default_factory=dict)  # Detail message by finding kind.

    @property
    def unformatted_text(self) -> str:
        """`text` without capitals and punctuation, for comparing sentences under any text policy."""
        return remove_formatting(self.text)

    def get_drop_reason(self, drop_kinds: tuple[str, ...]) -> str | None:
        """Return the first finding in `drop_kinds` or, for a dev or test row, in `UNSCORABLE_KINDS`; else None."""
        if self.findings and self.utterance.split in SPLITS[1:]:
            has_reference = bool(self.utterance.text)  # A reference of only markers is scorable: words are insertions.
            drop_kinds = tuple(kind for kind in UNSCORABLE_KINDS if not (kind == "empty_text" and has_reference))
        return self.find_first(drop_kinds)

    def find_first(self, kinds: tuple[str, ...]) -> str | None:
        return next((kind for kind in kinds if kind in self.findings), None) if self.findings else None

    def build_ledger_entry(self, reason: str | None) -> dict[str, Any]:
        """Return the row's record for ledger.jsonl and dropped.jsonl. `reason` is None for a kept row."""
        row = self.utterance
        entry = {
            "source": row.source_location,
            "id": row.id,
            "split": row.split,
            "language": row.language,
            "text": row.text,
        }
        return entry | {"kept": not reason, "reason": reason, "detail": self.findings.get(reason or "")}


def group_by_language(rows: Iterable[CheckedRow]) -> dict[str, list[CheckedRow]]:
    """Group rows by language code, in sorted order. Each group keeps the order of `rows`."""
    get_language = attrgetter("utterance.language")
    return {code: list(group) for code, group in groupby(sorted(rows, key=get_language), get_language)}
