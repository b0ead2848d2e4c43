"""Stitching the outputs of overlapping windows, offline and in buffered streams, without losing or repeating a token.

`Stitcher` does the merging for both. They differ in how they choose the boundary: offline, both windows are known and
can be compared; a stream must commit frames before the next window exists.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from dondo.inference.offline import SegmentOutput
from dondo.text.vocabulary import Vocabulary

MIN_OVERLAP_S = 1.44  # Adjacent windows overlap by their language prefix, which is shorter.
AGREEMENT_WINDOW_FRAMES = 5
HISTORY_TOKENS = 4


class Stitcher:
    """Takes each output frame from exactly one window. Boundaries are frame indices in the whole recording.

    Attributes:
        pending: The frames that are not committed yet, which a later window may replace.
    """

    def __init__(self, first_output: SegmentOutput) -> None:
        self.pending = first_output

    def splice(self, output: SegmentOutput, boundary: int) -> None:
        """Replace the pending frames from `boundary` on with those of a later window."""
        head, tail = _split_output(self.pending, boundary)[0], _split_output(output, boundary)[1]
        self.pending = head._replace(frames=np.concatenate([head.frames, tail.frames]))

    def commit(self, boundary: int) -> SegmentOutput:
        """Remove and return the pending frames before `boundary`."""
        committed, self.pending = _split_output(self.pending, boundary)
        return committed


def stitch_segments(
    outputs: Iterable[SegmentOutput], vocabulary: Vocabulary, frame_s: float
) -> Iterator[SegmentOutput]:
    """Yield a recording's segment outputs without their overlaps, split only between words."""
    stitcher = None
    for output in outputs:
        if stitcher and (stitcher.pending.end_frame - output.start_frame) * frame_s >= MIN_OVERLAP_S:
            earlier, later = (
                part.frames[:, : len(vocabulary.tokens)].argmax(axis=1) for part in (stitcher.pending, output)
            )
            start_frame = stitcher.pending.start_frame
            offset = output.start_frame - start_frame
            boundary = offset + _find_agreement_boundary(earlier[offset:], later, vocabulary.blank_id)
            stitcher.splice(output, start_frame + boundary)
            yield stitcher.commit(start_frame + _find_word_boundary(earlier[:boundary], vocabulary))
        else:
            if stitcher:
                yield stitcher.pending
            stitcher = Stitcher(output)
    if stitcher:
        yield stitcher.pending


def find_stable_boundary(labels: np.ndarray, min_index: int, max_index: int) -> int:
    """The last index in the range that is inside a run of one label, or `max_index` if there is none.

    At such a boundary, a token that the next window shifts by a frame is neither lost nor repeated.
    """
    indices = range(min(max_index, len(labels) - 1), max(min_index, 1) - 1, -1)
    return next((index for index in indices if labels[index - 1] == labels[index]), max_index)


def _split_output(output: SegmentOutput, boundary: int) -> tuple[SegmentOutput, SegmentOutput]:
    head, tail = np.split(output.frames, [boundary - output.start_frame])
    return output._replace(frames=head), output._replace(start_frame=boundary, frames=tail)


def _find_agreement_boundary(earlier: np.ndarray, later: np.ndarray, blank: int) -> int:
    """The index at which two windows' labels agree and that has the most context. Both start at the same frame."""
    overlap = min(len(earlier), len(later))
    earlier, later = earlier[:overlap], later[:overlap]
    scores = np.convolve(earlier == later, np.ones(AGREEMENT_WINDOW_FRAMES), "same")
    # The last tokens must match too, or a word that the windows align differently would be repeated or lost.
    histories = zip(_generate_histories(earlier, blank), _generate_histories(later, blank), strict=True)
    scores += 2 * AGREEMENT_WINDOW_FRAMES * np.array([first == second for first, second in histories])
    return int((scores - AGREEMENT_WINDOW_FRAMES * np.abs(np.linspace(-1, 1, overlap))).argmax())


def _generate_histories(labels: np.ndarray, blank: int) -> Iterator[tuple[int, ...]]:
    """For each frame, the last HISTORY_TOKENS tokens that were emitted before it."""
    tokens: tuple[int, ...] = ()
    previous = blank
    for label in labels.tolist():
        yield tokens
        if label not in (blank, previous):
            tokens = (*tokens, label)[-HISTORY_TOKENS:]
        previous = label


def _find_word_boundary(labels: np.ndarray, vocabulary: Vocabulary) -> int:
    """The index of the last word delimiter or, if there is none, of the middle of the longest run of blanks.

    With no blank either, it is the start of the last token, which would be emitted twice if its run were split.
    """
    if len(delimiter_indices := np.flatnonzero(labels[1:] == vocabulary.ids.get(vocabulary.delimiter))):
        return int(delimiter_indices[-1]) + 1
    token_indices = np.array([0, *np.flatnonzero(labels != vocabulary.blank_id), len(labels)])
    if np.diff(token_indices).max() <= 1:
        return int(np.flatnonzero(np.diff(labels, prepend=-1)).max(initial=0))
    longest_gap = np.diff(token_indices).argmax()
    return int(token_indices[longest_gap] + token_indices[longest_gap + 1] + 1) // 2
