"""dondo align"""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dondo.cli import options
from dondo.cli.prepare import DevShare, TestShare, print_summary
from dondo.cli.printing import print_json

log = logging.getLogger(__name__)


class Format(StrEnum):
    CTM = "ctm"
    TEXTGRID = "textgrid"


def command(
    model: options.Model,
    audio: Annotated[Path, Argument(metavar="AUDIO", help="A recording of any length, or a directory of them.")],
    text: Annotated[
        Path, Argument(metavar="TEXT", help="A text file, or a directory of .txt files named after the recordings.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The output directory for the manifests and the ledger.")],
    language: Annotated[
        str | None, Option("--language", "-l", help="The language of the text. By default the model's, if it has one.")
    ] = None,
    model_language: Annotated[
        str | None, Option(help="The related language to run a multilingual model in, if it lacks the text's.")
    ] = None,
    formats: Annotated[
        list[Format] | None, Option("--format", help="Also write a file per recording with word times; repeatable.")
    ] = None,
    max_duration_s: Annotated[float, Option(min=1, max=600, help="The maximum segment duration.")] = 15,
    min_confidence: Annotated[
        float | None, Option(min=0, max=1, help="Drop segments with a lower confidence. By default 0.15.")
    ] = None,
    policy: options.Policy = None,
    keep: options.Keep = None,
    dev_share: DevShare = 0.05,
    test_share: TestShare = 0.1,
    as_json: options.Json = False,
    overwrite: options.Overwrite = False,
    vad: options.Vad = True,
    workers: options.Workers = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Split long recordings and their text into sentence-sized training segments. Rerun the command to resume."""
    from dondo.data.prepare import PrepareSettings
    from dondo.data.utterance import assign_default_language
    from dondo.inference.checkpoint import find_checkpoint
    from dondo.inference.recognizer import Recognizer
    from dondo.text.languages import UNDETERMINED, resolve_language_code
    from dondo.text.policy import STANDARD_POLICY, load_policy
    from dondo.workflows.align import CtcSegmenter
    from dondo.workflows.align_corpus import align_corpus
    from dondo.workflows.alignment_segments import MIN_CONFIDENCE, SegmentLimits
    from dondo.workflows.alignment_text import read_pairs

    audio, text = audio.expanduser(), text.expanduser()
    recordings = read_pairs(audio, text, resolve_language_code(language or UNDETERMINED))
    rules, checkpoint = load_policy(policy or STANDARD_POLICY), find_checkpoint(model)
    recognizer = Recognizer.from_pretrained(checkpoint, device=device, precision=precision, lm=False, vad=vad)
    if not language and len(recognizer.languages) == 1:
        log.info("The text is taken to be in %s, like the model. If it is not, give --language.", *recognizer.languages)
        assign_default_language(recordings, resolve_language_code(recognizer.languages[0]))
    settings = PrepareSettings([str(audio), str(text)], max_duration_s, sorted(keep or ()), dev_share, test_share)
    min_confidence = MIN_CONFIDENCE if min_confidence is None else min_confidence
    limits = SegmentLimits(max_duration_s, min_confidence, keeps_numbers="digits" in settings.keep)
    segmenter = CtcSegmenter(recognizer, checkpoint, rules, limits, model_language)
    format_names = sorted({each.value for each in formats or ()})
    record = align_corpus(
        recordings, output, segmenter, settings, formats=format_names, overwrite=overwrite, workers=workers
    )
    if as_json:
        print_json(record)
    else:
        print_summary(record, output, "segment")
