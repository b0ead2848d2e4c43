"""Streaming recognition of raw PCM on stdin, for `transcribe -`."""

import signal
import sys
from typing import Any

from dondo.audio.decoding import read_raw_audio
from dondo.cli.printing import print_json
from dondo.cli.transcripts import serialize_transcript
from dondo.escaping import escape_control_characters
from dondo.inference.stream import Stream


class _StreamPrinter:
    """Prints one utterance per line. Output is append-only, so it is the same in a terminal and in a file."""

    def __init__(self, stream: Stream, as_json: bool) -> None:
        self.stream, self.as_json = stream, as_json
        self.final_count = self.word_count = 0
        self.partial_text = ""

    def print_updates(self) -> None:
        stream = self.stream
        for final in stream.finals[self.final_count :]:
            if self.as_json:
                print_json({"final": True, **serialize_transcript(final)})
            else:
                self._print_new_words([word.text for word in final.words])
                print()
            self.final_count, self.word_count, self.partial_text = self.final_count + 1, 0, ""
        if not self.as_json:
            self._print_new_words([word.text for word in stream.partial.words[: stream.stable_words]])
        elif stream.partial.text != self.partial_text:
            self.partial_text = stream.partial.text
            print_json({"final": False, **serialize_transcript(stream.partial)})
        sys.stdout.flush()

    def _print_new_words(self, words: list[str]) -> None:
        for word in words[self.word_count :]:
            print(" " * bool(self.word_count) + escape_control_characters(word), end="")
            self.word_count += 1


def transcribe_stdin(stream: Stream, sample_rate: int, as_json: bool) -> None:
    """Feed stdin to `stream` until end of input or SIGINT, then flush it and print the remaining words."""
    printer = _StreamPrinter(stream, as_json)
    is_processing = is_interrupted = False

    def handle_sigint(*_: Any) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        if not is_processing:  # Interrupting a step would leave the stream's state inconsistent.
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGINT, handle_sigint)
    try:
        for samples in read_raw_audio(sys.stdin.buffer, sample_rate):
            is_processing = True
            stream.accept(samples)
            printer.print_updates()
            is_processing = False
            if is_interrupted:
                break
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    stream.finish()
    printer.print_updates()
