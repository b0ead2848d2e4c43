"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dondo.errors import DondoError

if TYPE_CHECKING:
    from dondo.data.readers import ReadOptions

Model = Annotated[
    str, Argument(metavar="MODEL", help="A run directory, a checkpoint directory, an export or a Hub id.")
]
AnyModel = Annotated[
    str,
    Argument(metavar="MODEL", help="A run directory, a checkpoint directory or a Hub id. Whisper and MMS work too."),
]
Data = Annotated[str, Argument(metavar="DATA", help="A manifest, a corpus directory or a Hub id.")]
Sources = Annotated[list[str], Argument(metavar="DATA...", help="Manifests, corpus directories or Hub ids.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Language = Annotated[str | None, Option("--language", "-l", help="A language code or name.")]
Languages = Annotated[
    list[str] | None,
    Option("--language", "-l", help="Use only this language; repeatable. Given once, it also labels unlabelled rows."),
]
Columns = Annotated[list[str] | None, Option("--column", metavar="ROLE=NAME", help="Name a column; repeatable.")]
AudioRoot = Annotated[Path | None, Option(help="The directory that relative audio paths are resolved against.")]
Split = Annotated[str, Option(help="The split to use, if DATA has several.")]
Policy = Annotated[str | None, Option(help="A text policy, by name or as a YAML file.")]
RowsOutput = Annotated[
    Path | None, Option("--output", "-o", help="Write each row's hypothesis and errors as JSON lines.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace output files that were edited, or are not dondo's.")]
Html = Annotated[Path | None, Option(help="Write an HTML report: word alignments, confusions, scores by group.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default a GPU if there is one.")]
Precision = Annotated[
    str | None,
    Option(help="fp32, bf16, fp16, or auto for the fastest that the device has, which a GPU uses by default."),
]
LookAhead = Annotated[
    int | None, Option(help="Streaming look-ahead: the newest audio, which is encoded again with the next chunk.")
]
PrefixFrames = Annotated[int | None, Option(help="The language prefix's length, if not the model's own.")]
Lm = Annotated[
    list[Path] | None, Option("--lm", help="An ARPA language model in place of those stored; one per language.")
]
NoLm = Annotated[bool, Option("--no-lm", help="Do not use the language models stored with the model.")]
Hotwords = Annotated[list[str] | None, Option(metavar="WORDS", help="Words to boost, such as names: Amina,Otieno.")]
HotwordsFile = Annotated[Path | None, Option(help="A text file of words to boost, one per line.")]
HotwordWeight = Annotated[float | None, Option(help="The strength of word boosting.")]
Vad = Annotated[bool, Option(help="Skip audio in which voice activity detection finds no speech.")]
Keep = Annotated[list[str] | None, Option(metavar="KIND", help="Do not drop rows for this finding; repeatable.")]
MaxDuration = Annotated[
    float | None, Option(min=1, max=600, help="The maximum clip duration. By default 60, or 30 when segmenting.")
]
Workers = Annotated[int | None, Option(min=1, help="Processes that decode audio. By default one for each core.")]


def build_read_options(
    languages: list[str] | None, columns: list[str] | None, audio_root: Path | None, split: str | None = None
) -> "ReadOptions":
    """Convert `--language`, `--column`, `--audio-root` and `--split` to the corpus readers' options."""
    from dondo.data.readers import ReadOptions

    return ReadOptions(parse_columns(columns), split_commas(languages), audio_root, splits=[split] if split else [])


def parse_columns(columns: list[str] | None) -> dict[str, str]:
    """Convert `ROLE=NAME` values to column names by role."""
    if invalid := [column for column in columns or () if "=" not in column]:
        raise DondoError(f"--column {invalid[0]} lacks its role. Write it like --column text={invalid[0]}.")
    return dict(column.split("=", 1) for column in columns or ())


def split_commas(values: list[str] | None) -> list[str]:
    """Flatten a repeatable option whose values may be comma-separated lists."""
    return [part for value in values or () for part in value.split(",")]
