"""Simulated streaming: feeding rows through `Stream` chunk by chunk, and measuring error rates and latency."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from dondo.audio.decoding import SAMPLE_RATE, Waveform
from dondo.data.parallel import ProcessGroup
from dondo.data.utterance import Utterance
from dondo.errors import AudioError
from dondo.evaluation.offline import score_transcripts
from dondo.evaluation.report import Report
from dondo.evaluation.sharding import distributed_map, is_main_process
from dondo.inference.recognizer import Recognizer
from dondo.inference.stream import Stream
from dondo.inference.transcript import Transcript
from dondo.progress import create_progress_bar
from dondo.text.normalizer import TextRules

DEFAULT_STREAM_COUNT = 16
MAX_STREAM_COUNT = 256


@dataclass
class StreamTrace:
    """The history of one stream's partial transcripts. Times are seconds of audio sent."""

    transcript: Transcript = field(default_factory=lambda: Transcript.from_words((), None))
    stable_since_s: list[float] = field(default_factory=list)  # When each word, and all before it, last changed.
    last_change_s: float = 0.0
    update_count: int = 0
    revision_count: int = 0  # Updates that changed earlier text instead of appending.
    duration_s: float = 0.0
    compute_s: float = 0.0

    def update(self, transcript: Transcript, now_s: float) -> None:
        """Record the partial transcript after `now_s` seconds of audio."""
        previous, self.transcript, self.duration_s = self.transcript, transcript, now_s
        if transcript.text != previous.text:
            pairs = zip(previous.words, transcript.words, strict=False)
            stable_count = len(list(takewhile(lambda pair: pair[0].text == pair[1].text, pairs)))
            self.stable_since_s[stable_count:] = [now_s] * (len(transcript.words) - stable_count)
            self.last_change_s = now_s
            self.update_count += 1
            self.revision_count += not transcript.text.startswith(previous.text)

    def generate_word_delays_s(self, offline: Transcript) -> Iterator[float]:
        """Yield the delay of each word that `offline` also has, measured from its end time in `offline`."""
        matcher = SequenceMatcher(None, self.transcript.text.split(), offline.text.split(), autojunk=False)
        for start, offline_start, count in matcher.get_matching_blocks():
            for offset in range(count):
                yield self.stable_since_s[start + offset] - offline.words[offline_start + offset].end_s


def stream_rows(
    recognizer: Recognizer,
    utterances: Sequence[Utterance],
    chunk_ms: int,
    *,
    look_ahead_ms: int | None = None,
    stream_count: int = DEFAULT_STREAM_COUNT,
    prefix: bool = True,
    progress: bool = True,
) -> list[StreamTrace | AudioError]:
    """Stream each row in packets of one chunk.

    Args:
        recognizer: The model.
        utterances: The rows.
        chunk_ms: The chunk size.
        look_ahead_ms: The look-ahead, if not the stream's default.
        stream_count: The number of concurrent streams, which are encoded as one batch.
        prefix: Whether to condition the model on each row's language.
        progress: Whether to show a progress bar.

    Returns:
        For each row in order, its trace, or the error if its audio cannot be read.
    """
    chunk_samples = chunk_ms * SAMPLE_RATE // 1000
    results: list[StreamTrace | AudioError] = []
    active: dict[Stream, tuple[StreamTrace, Waveform, int]] = {}
    with create_progress_bar(f"streaming {chunk_ms} ms", len(utterances), "clip", enabled=progress) as bar:
        while active or len(results) < len(utterances):
            if len(active) < stream_count and len(results) < len(utterances):
                row = utterances[len(results)]
                try:
                    samples = np.concatenate(list(row.iter_blocks()))
                except AudioError as error:
                    results.append(error)
                    bar.update()
                    continue
                results.append(trace := StreamTrace())
                stream = recognizer.stream(row.language if prefix else None, chunk_ms, look_ahead_ms=look_ahead_ms)
                active[stream] = (trace, samples, 0)
                continue
            packets = {
                stream: clip[position : position + chunk_samples] if position < len(clip) else None
                for stream, (_, clip, position) in active.items()
            }
            start = time.perf_counter()
            transcripts = recognizer.accept(packets)
            compute_s = (time.perf_counter() - start) / len(packets)
            for stream, transcript in transcripts.items():
                trace, samples, position = active.pop(stream)
                trace.update(transcript, min(position + chunk_samples, len(samples)) / SAMPLE_RATE)
                trace.compute_s += compute_s
                if packets[stream] is None:
                    bar.update()
                else:
                    active[stream] = (trace, samples, position + chunk_samples)
    return results


def get_final_transcripts(traces: Sequence[StreamTrace | AudioError]) -> list[Transcript | AudioError]:
    """Return the final transcript of each trace. Errors pass through."""
    return [trace.transcript if isinstance(trace, StreamTrace) else trace for trace in traces]


@dataclass(frozen=True)
class StreamingReport:
    """Error rates and latency at one chunk size. Field names other than `scores` are JSON output keys."""

    chunk_ms: int
    look_ahead_ms: int
    cached: bool  # True for cache-aware streaming, False for buffered streaming.
    scores: Report
    word_delay_ms: dict[str, int | None]  # By percentile, `p50` and `p90`. Compute time is not included.
    end_delay_ms: dict[str, int | None]
    revised_partials: float  # Percent of the updates.
    real_time_factor: float
    streams: int

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "scores"} | self.scores.as_json()


def evaluate_streaming(
    recognizer: Recognizer,
    utterances: Sequence[Utterance],
    offline: Sequence[Transcript | AudioError],
    rules: TextRules,
    chunk_ms: int,
    *,
    look_ahead_ms: int | None = None,
    stream_count: int = DEFAULT_STREAM_COUNT,
    prefix: bool = True,
    processes: ProcessGroup | None = None,
) -> StreamingReport:
    """Stream and score the rows. `offline` holds their full-context transcripts, which give the word end times."""
    stream_shard = partial(
        stream_rows,
        recognizer,
        chunk_ms=chunk_ms,
        look_ahead_ms=look_ahead_ms,
        stream_count=stream_count,
        prefix=prefix,
        progress=is_main_process(processes),
    )
    results = distributed_map(processes, stream_shard, utterances) if processes else stream_shard(utterances)
    traces = [trace for trace in results if isinstance(trace, StreamTrace)]
    timed = [
        (trace, offline_transcript)
        for trace, offline_transcript in zip(results, offline, strict=True)
        if isinstance(trace, StreamTrace)
        and isinstance(offline_transcript, Transcript)
        and trace.stable_since_s
        and offline_transcript.words
    ]
    return StreamingReport(
        chunk_ms,
        recognizer.stream(
            utterances[0].language if prefix else None, chunk_ms, look_ahead_ms=look_ahead_ms
        ).look_ahead_ms,
        recognizer.info.streaming is not None,
        Report.from_rows(
            score_transcripts(recognizer, utterances, get_final_transcripts(results), rules), rules.policy
        ),
        _compute_percentiles_ms(
            [delay for trace, offline_transcript in timed for delay in trace.generate_word_delays_s(offline_transcript)]
        ),
        _compute_percentiles_ms(
            [trace.last_change_s - offline_transcript.words[-1].end_s for trace, offline_transcript in timed]
        ),
        round(
            100 * sum(trace.revision_count for trace in traces) / (sum(trace.update_count for trace in traces) or 1), 2
        ),
        round(sum(trace.compute_s for trace in traces) / (sum(trace.duration_s for trace in traces) or 1), 4),
        min(stream_count, len(traces)),
    )


def _compute_percentiles_ms(seconds: Sequence[float]) -> dict[str, int | None]:
    return {f"p{rank}": round(1000 * float(np.percentile(seconds, rank))) if seconds else None for rank in (50, 90)}
