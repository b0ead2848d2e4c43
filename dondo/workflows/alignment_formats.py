"""Writing a recording's alignment as CTM or as a Praat TextGrid."""

from pathlib import Path

from dondo.data.segments import AlignedSegment
from dondo.files import atomic_write, write_text
from dondo.workflows.align import RecordingAlignment
from dondo.workflows.alignment_segments import TimedWord, compute_confidence


def write_ctm(path: Path, name: str, alignment: RecordingAlignment) -> None:
    """Write a line for each spoken word: recording, channel, start, duration, normalized word and confidence."""
    lines = []
    for word in alignment.timeline:
        if word.word_index is not None:
            text, confidence = alignment.words[word.word_index].normalized, compute_confidence([word]) or 0
            recording, text = ("_".join(field.split()) for field in (name, text))
            lines.append(f"{recording} 1 {word.start_s:.3f} {word.end_s - word.start_s:.3f} {text} {confidence:.3f}\n")
    write_text(path, "".join(lines))


def write_textgrid(path: Path, alignment: RecordingAlignment) -> None:
    """Write the interval tiers segments, words, confidence, and rejected, which has the reasons."""
    from praatio.textgrid import IntervalTier, Textgrid  # type: ignore[import-untyped]

    words, segments = alignment.words, [segment for segment in alignment.segments if segment.end_s > segment.start_s]
    end_s = max([alignment.duration_s, *(word.end_s for word in alignment.timeline)])
    tiers: dict[str, list[tuple[AlignedSegment | TimedWord, str | None]]] = {
        "segments": [(segment, segment.text) for segment in segments],
        "words": [(word, words[word.word_index].raw) for word in alignment.timeline if word.word_index is not None],
        "confidence": [
            (segment, f"{segment.confidence:.2f}") for segment in segments if segment.confidence is not None
        ],
        "rejected": [(segment, segment.rejection_reason) for segment in segments],
    }
    grid = Textgrid(0, end_s)
    for tier_name, entries in tiers.items():
        intervals = [(span.start_s, span.end_s, label) for span, label in entries if label]
        grid.addTier(IntervalTier(tier_name, intervals, 0, end_s))
    with atomic_write(path) as temporary:
        grid.save(str(temporary), "long_textgrid", includeBlankSpaces=True)
