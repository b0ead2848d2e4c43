"""Alignment and segmentation, on synthetic log-probabilities whose word times are known."""

import random
import string
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dondo.decoding import long_alignment
from dondo.text.policy import load_policy
from dondo.text.vocabulary import Vocabulary
from dondo.workflows.align import Emissions, align_emissions
from dondo.workflows.alignment_segments import SegmentLimits, create_segments
from dondo.workflows.alignment_text import Boundary, split_words

FRAME_S = 0.04
VOCABULARY = Vocabulary().add_characters([string.ascii_lowercase])
RULES = load_policy()


def generate_text(word_count, seed):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8))) for _ in range(word_count))


def speak(*parts, error_rate=0.0):
    """Each part is a text, or a pause in seconds. Return the emissions, and the start time of each part."""
    rng, labels, starts_s = np.random.default_rng(0), [], []
    for part in parts:
        starts_s.append(len(labels) * FRAME_S)
        if isinstance(part, str):
            labels += [label for token in VOCABULARY.encode(f"{part} ") for label in (token, 0)]
        else:
            labels += [0] * round(part / FRAME_S)
    labels = np.array(labels, int)
    log_probs = np.where(np.eye(len(VOCABULARY.tokens), dtype=bool)[labels], 0, -12).astype(np.float16)
    errors = np.flatnonzero((labels > 2) & (rng.random(len(labels)) < error_rate))
    log_probs[errors, labels[errors]] = -3
    log_probs[errors, rng.integers(3, len(VOCABULARY.tokens), len(errors))] = 0
    return Emissions(log_probs, np.arange(len(labels)) * FRAME_S, FRAME_S, len(labels) * FRAME_S), starts_s


def segment(emissions, text, max_duration_s=15, **limits):
    words = split_words(text, RULES, "swh")
    timeline = align_emissions(emissions, VOCABULARY, words)
    return create_segments(words, timeline, emissions.duration_s, SegmentLimits(max_duration_s, **limits))


def summarize(segments):
    return [(each.text, each.rejection_reason) for each in segments]


def test_sentences_become_segments_across_windows_despite_recognition_errors():
    sentences = [generate_text(8, seed) for seed in range(30)]
    emissions, starts_s = speak(*sentences, error_rate=0.3)
    segments = segment(emissions, "\n".join(sentences))
    assert summarize(segments) == [(sentence, None) for sentence in sentences]
    assert [each.start_s for each in segments] == pytest.approx(starts_s, abs=0.07)
    # An error costs 3 nats, so the geometric mean per letter is near exp(-0.3 * 3).
    assert np.median([each.confidence for each in segments]) == pytest.approx(0.41, abs=0.05)


def test_extra_speech_and_unspoken_text_are_rejected_separately():
    first, second, third, introduction, aside, heading = (generate_text(9, seed) for seed in range(6))
    emissions, starts_s = speak(introduction, first, second, aside, third, error_rate=0.15)
    segments = segment(emissions, f"{first} {heading} {second} {third}")
    assert summarize(segments) == [
        ("", "untranscribed_speech"),
        (first, None),
        (heading, "unspoken_text"),
        (second, None),
        ("", "untranscribed_speech"),
        (third, None),
    ]
    assert [segments[index].start_s for index in (1, 3, 4, 5)] == pytest.approx(starts_s[1:], abs=0.07)


@pytest.mark.parametrize(("extra_text", "reason"), [("", "untranscribed_speech"), ("12", "digits")])
def test_poorly_matching_word_next_to_other_speech_is_rejected_alone(extra_text, reason):
    first, aside, second = (generate_text(9, seed) for seed in range(3))
    emissions, starts_s = speak(first, "kabla", aside, second)
    # The model prefers "x" to each letter of the word before the aside.
    frames = np.arange(round(starts_s[1] / FRAME_S), round(starts_s[2] / FRAME_S) - 2, 2)
    emissions.log_probs[frames, emissions.log_probs[frames].argmax(axis=1)] = -1.8
    emissions.log_probs[frames, VOCABULARY.ids["x"]] = 0
    assert summarize(segment(emissions, f"{first} kabla {extra_text} {second}")) == [
        (first, None),
        ("kabla", "unaligned"),
        (extra_text, reason),
        (second, None),
    ]
    whole_text = f"{first} kabla {aside} {second}"
    assert summarize(segment(emissions, whole_text, max_duration_s=60)) == [(whole_text, None)]


def test_numbers_match_speech_or_nothing():
    first, second, third = (generate_text(6, seed) for seed in range(3))
    emissions, starts_s = speak(first, "kumi na mbili", second, third)
    text = f"{first} 12 {second} 7 {third}"
    segments = segment(emissions, text)
    assert summarize(segments) == [
        (first, None),
        ("12", "digits"),
        (second, None),
        ("7", "unspoken_text"),
        (third, None),
    ]
    assert (segments[1].start_s, segments[1].end_s) == pytest.approx(starts_s[1:3], abs=0.07)
    assert summarize(segment(emissions, text, keeps_numbers=True))[0] == (f"{first} 12 {second}", None)


def test_anchors_find_a_chapter_in_a_book_with_bounded_windows(monkeypatch):
    state_counts, align_words = [], long_alignment.align_words

    def record_size(scores, words, has_wildcard):
        state_counts.append(len(scores) * sum(map(len, words)))
        return align_words(scores, words, has_wildcard)

    monkeypatch.setattr(long_alignment, "align_words", record_size)
    first, second, skipped = generate_text(60, 0), generate_text(60, 1), generate_text(2000, 2)
    # The introduction is longer than a window, and quotes the end of the text.
    emissions, _ = speak(generate_text(90, 3), second[-60:], first, second, error_rate=0.2)
    segments = segment(emissions, f"{skipped} {first} {skipped[::-1]} {second}")
    assert " ".join(each.text for each in segments if not each.rejection_reason) == f"{first} {second}"
    assert max(state_counts) < 1000 * 6000


def test_text_without_anchors_is_aligned():
    refrain = generate_text(8, 0)
    segments = segment(speak(*[refrain] * 20)[0], f"{refrain}\n" * 20)
    assert summarize(segments) == [(refrain, None)] * 20


def test_letters_outside_the_vocabulary_are_aligned():
    emissions, _ = speak("mundu mwega na ngombe yake ni nyingi")
    assert summarize(segment(emissions, text := "mũndũ mwɛga na ng'ombe yake ni nyingi")) == [(text, None)]


def test_long_pause_is_excluded_and_long_sentence_is_split_at_its_longest_pause():
    first, second, third = (generate_text(12, seed) for seed in range(3))
    emissions, starts_s = speak(first, 20, second, 0.4, third)
    segments = segment(emissions, f"{first} {second} {third}", max_duration_s=10)
    assert summarize(segments) == [(first, None), (second, None), (third, None)]
    assert segments[0].end_s < starts_s[1] + 0.6
    assert segments[1].start_s > starts_s[2] - 0.6


def test_low_confidence_is_rejected():
    emissions, _ = speak(text := generate_text(10, 0), error_rate=0.3)
    assert summarize(segment(emissions, text, min_confidence=0.9)) == [(text, "unaligned")]


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(["both", "both", "audio", "text", "number", "pause"]), st.integers(1, 9)), max_size=6
    )
)
def test_segments_partition_the_text_and_never_overlap(parts):
    spoken, written = [], []
    for seed, (kind, size) in enumerate(parts):
        text = generate_text(size, seed)
        spoken += [] if kind == "text" else [size / 3 if kind == "pause" else text]
        written += {"both": [text], "text": [text], "number": [str(size)]}.get(kind, [])
    emissions, _ = speak(*spoken, error_rate=0.2)
    segments = segment(emissions, " ".join(written), max_duration_s=3)
    assert [word for each in segments for word in each.text.split()] == " ".join(written).split()
    times_s = [0, *(time_s for each in segments for time_s in each[:2]), emissions.duration_s + 1e-6]
    assert all(earlier <= later for earlier, later in pairwise(times_s))
    assert all(each.end_s - each.start_s <= 3 for each in segments if not each.rejection_reason)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1Hapo mwanzo,Mungu. ²Nayo nchi", "1 Hapo mwanzo, Mungu.| ² Nayo nchi"),
        ("moja mbili\ntatu", "moja mbili| tatu"),
        ("Moja. Mbili\ntatu. Nne\n\nTano", "Moja.| Mbili tatu.| Nne| Tano"),
        ("« Ndiyo ! » [long pause] saa 12.30 leo", "« Ndiyo ! » [long pause]| saa 12.30 leo"),
    ],
)
def test_sentence_boundaries(text, expected):
    words = split_words(text, RULES, "swh")
    assert " ".join(word.raw + "|" * (word.boundary is Boundary.SENTENCE) for word in words) == expected
