"""`dondo pseudo-label`, with a mock backend."""

import csv
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from accelerate import PartialState
from helpers import SAMPLE, build_tiny_config, generate_noise, load_speech, read_lines, read_record, write_lines
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.recordings import write_audio
from dondo import Recognizer
from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.fingerprints import FINGERPRINTS_FILE, ROLE_TEST, ROLE_UNSEEN
from dondo.artifacts.language_model import LanguageModel
from dondo.data.audio_info import AudioInfo
from dondo.data.checks import RowLimits
from dondo.data.findings import CheckedRow
from dondo.data.fingerprints import Fingerprints
from dondo.data.index import read_index
from dondo.data.readers import ReadOptions, read_corpus
from dondo.data.utterance import Utterance
from dondo.decoding.ngrams import generate_arpa_lines
from dondo.errors import DondoError
from dondo.inference import recognizer as recognizer_module
from dondo.publishing.card import PublisherInfo, render_model_card
from dondo.text.vocabulary import Vocabulary
from dondo.training.data.corpus import load_corpora
from dondo.training.recipe.schema import DataSection
from dondo.workflows import pseudo_label
from dondo.workflows.pseudo_label import pseudo_label_audio
from dondo.workflows.pseudo_label_review import write_review_sheet
from dondo.workflows.pseudo_label_segments import ConfidenceFilter, LabeledSegment, filter_segments, transcribe_segments

INFO = ModelInfo(Vocabulary().add_characters(["amn"]), {"swh": 27})
CORRECTION = "habari za asubuhi rafiki yangu mpendwa sana"
KEEP_ALL = ConfidenceFilter(keep_share=1)


class MockBackend:
    """Emits "mama" repeatedly, with "n" as the runner-up of "m". Confidence is a function of the clip's length."""

    batch_frames, frame_s = 1500, 0.02

    def __init__(self, info, max_clip_count=None):
        self.info, self.max_clip_count, self.clip_count = info, max_clip_count, 0

    def log_probs(self, clips):
        if self.clip_count == self.max_clip_count:
            raise KeyboardInterrupt
        self.clip_count += len(clips)
        return [self.build_frames(len(clip)) for clip in clips]

    def build_frames(self, length):
        vocabulary, confidence = self.info.vocabulary, 0.6 + length % 37 / 100
        labels = np.full(length, vocabulary.blank_id)
        labels[::4] = np.resize(vocabulary.encode("mama mama")[:5], len(labels[::4]))
        probabilities = np.eye(len(vocabulary.tokens))[labels] + 1e-6
        probabilities[labels == vocabulary.ids["m"], vocabulary.ids["m"]] = confidence
        probabilities[labels == vocabulary.ids["m"], vocabulary.ids["n"]] = 1 - confidence
        language_logits = np.zeros((length, len(self.info.language_id_classes)))
        language_logits[:, :1] = 5  # Always the first class.
        return np.hstack([np.log(probabilities), language_logits]).astype(np.float32)


def label(sources, output, backend=None, *, info=INFO, language_models=(), vad=True, **options):
    recognizer = Recognizer(backend or MockBackend(info), info, language_models, vad=vad)
    options = {"model_id": "mock", "workers": 1, "confidence_filter": KEEP_ALL} | options
    return pseudo_label_audio(recognizer, [str(source) for source in sources], output, **options)


def read_reasons(output):
    return {entry["id"]: entry["reason"] for entry in read_lines(output / "ledger.jsonl")}


def load_training_corpus(cache_directory, **data):
    base = SimpleNamespace(config=build_tiny_config(), info=INFO)
    section, state = DataSection.model_validate(data), PartialState(cpu=True)
    return load_corpora([section], base, state, cache_directory, text_info=INFO, drops_dev_rows=False)[0]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """A long recording, a clip, a copy of the clip, noise and a broken file."""
    directory = tmp_path_factory.mktemp("pool") / "raw"
    directory.mkdir()
    speech = load_speech(40)
    write_audio(directory / "long.wav", speech[: 36 * 16_000])
    write_audio(directory / "clip.wav", speech[36 * 16_000 :])
    write_audio(directory / "copy.flac", speech[36 * 16_000 :] / 2)
    write_audio(directory / "noise.wav", generate_noise(48_000))
    (directory / "broken.mp3").write_text("not audio")
    return directory


@pytest.fixture(scope="module")
def labeled(pool, tmp_path_factory):
    output = tmp_path_factory.mktemp("labeled")
    return SimpleNamespace(output=output, result=label([pool], output), rows=read_lines(output / "train.jsonl"))


@pytest.fixture
def mock_cli(cli, monkeypatch):
    """Runs `dondo pseudo-label` with the checkpoint's metadata and a mock of its weights."""
    monkeypatch.setattr(recognizer_module, "load_backend", lambda path, *_: MockBackend(ModelInfo.from_directory(path)))
    return lambda *arguments, **options: cli("pseudo-label", *arguments, "--workers", 1, **options)


def test_output_is_a_prepared_corpus_with_a_complete_ledger(labeled):
    reasons = read_reasons(labeled.output)
    assert {name: reason for name, reason in reasons.items() if reason} == {
        "broken.mp3": "undecodable_audio",
        "copy.flac": "duplicate_audio",
        "noise.wav": "no_speech",
    }
    assert [row["id"] for row in labeled.rows] == [name for name, reason in reasons.items() if not reason]
    assert {(row["text_origin"], row["language"], row["text"][:9]) for row in labeled.rows} == {
        ("model", "swh", "mama mama")
    }
    indexed = read_index(str(labeled.output), INFO.rules, RowLimits(subsampling_factor=2))
    assert [row.utterance.is_pseudo_labeled for row in indexed] == [True] * len(labeled.rows)


@pytest.mark.parametrize("vad", [True, False])
def test_segments_cover_a_long_recording_without_overlap(pool, tmp_path, vad):
    label([pool / "long.wav"], tmp_path, vad=vad)
    spans = [(row["offset"], row["offset"] + row["duration"]) for row in read_lines(tmp_path / "train.jsonl")]
    assert all(earlier[1] <= later[0] + 1e-6 for earlier, later in pairwise(spans))
    assert max(end - start for start, end in spans) <= 24
    assert sum(end - start for start, end in spans) == pytest.approx(36, abs=2 if vad else 1e-6)


def test_interrupted_job_resumes_and_a_new_filter_transcribes_nothing(pool, labeled, tmp_path, monkeypatch):
    monkeypatch.setattr(pseudo_label, "SEGMENTS_PER_CHUNK", 2)
    with pytest.raises(KeyboardInterrupt):
        label([pool], tmp_path, MockBackend(INFO, max_clip_count=2))
    with pytest.raises(DondoError, match="only partly prepared"):
        read_corpus([tmp_path])
    label([pool], tmp_path, backend := MockBackend(INFO))
    assert (backend.clip_count, read_lines(tmp_path / "train.jsonl")) == (len(labeled.rows) - 2, labeled.rows)
    label([pool], tmp_path, MockBackend(INFO, max_clip_count=0), confidence_filter=ConfidenceFilter(0.01))
    assert read_lines(tmp_path / "train.jsonl") == [max(labeled.rows, key=lambda row: row["confidence"])]


def test_two_processes_share_the_work_and_write_the_same_corpus(pool, labeled, tmp_path, monkeypatch):
    monkeypatch.setattr(pseudo_label, "SEGMENTS_PER_CHUNK", 2)
    barrier, backends = threading.Barrier(2, timeout=60), [MockBackend(INFO), MockBackend(INFO)]

    def run_rank(rank):
        processes = SimpleNamespace(num_processes=2, process_index=rank, wait_for_everyone=barrier.wait)
        return label([pool], tmp_path, backends[rank], processes=processes).record

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(run_rank, range(2))) == [labeled.result.record] * 2
    counts = [backend.clip_count for backend in backends]
    assert (min(counts) > 0, sum(counts)) == (True, len(labeled.rows))
    assert read_lines(tmp_path / "train.jsonl") == labeled.rows


def test_existing_data_is_never_overwritten(pool, labeled, own_corpus, tmp_path):
    output = shutil.copytree(labeled.output, tmp_path / "labeled")
    write_lines(output / "train.jsonl", labeled.rows[1:])
    for directory, options, message in [
        (pool / "out", {}, "overlaps the source"),
        (own_corpus, {}, "not a pseudo-labelled corpus"),
        (output, {"model_id": "other"}, "labelled with other model"),
        (output, {}, "was edited"),
        (tmp_path / "new", {"model_id": None}, "model_id is required"),
    ]:
        with pytest.raises(DondoError, match=message):
            label([pool], directory, **options)


def test_language_model_is_used(pool, tmp_path):
    (path := tmp_path / "lm.arpa").write_text("".join(generate_arpa_lines(["nana nana nana"] * 5, 2)))
    label([pool / "clip.wav"], tmp_path / "out", language_models=[LanguageModel(path)])
    assert read_lines(tmp_path / "out" / "train.jsonl")[0]["text"].startswith("nana nana")


def test_embedded_audio_of_an_unlabeled_split_is_extracted(pool, tmp_path):
    (source := tmp_path / "source").mkdir()
    cells = [{"bytes": (pool / "clip.wav").read_bytes(), "path": "clip.wav"}]
    pq.write_table(pa.table({"audio": cells}), source / "unlabeled-0.parquet")
    label([source], tmp_path / "out")
    [row] = read_corpus([tmp_path / "out"])
    assert row.audio.startswith(str(tmp_path / "out"))
    assert len(row.decode().samples) == 4 * 16_000


def test_listed_and_identified_languages_are_filtered(pool, corpus, tmp_path):
    info = replace(INFO, languages={"swh": 27, "tsn": 40}, prefix_frames=1, language_id_classes=("swh", "tsn"))
    languages = {"agrees": "swh", "disagrees": "tsn", "unsupported": "fra", "unknown": None}
    rows = [
        {"id": name, "audio": str(corpus / "audio" / f"train-{index}.wav"), "language": language}
        for index, (name, language) in enumerate(languages.items())
    ]
    manifest = write_lines(tmp_path / "pool.jsonl", rows)
    label([manifest], tmp_path / "out", info=info)
    kept = {row["id"]: row["language"] for row in read_lines(tmp_path / "out" / "train.jsonl")}
    assert kept == {"agrees": "swh", "unknown": "swh"}
    assert set(read_reasons(tmp_path / "out").values()) == {None, "other_language"}
    with pytest.raises(DondoError, match="Give one --language"):
        label([manifest], tmp_path / "other", info=replace(info, language_id_classes=()))
    with pytest.raises(DondoError, match="not trained on 'fra'"):
        label([manifest], tmp_path / "other", info=info, options=ReadOptions(languages=["fra"]))


def build_segment(confidence, language="swh", character_count=100):
    row = CheckedRow(Utterance("", "", language=language), AudioInfo(sample_count=160_000), "a" * character_count)
    return LabeledSegment(row, "", confidence)


@given(st.lists(st.floats(0.01, 0.5), min_size=1, max_size=20), st.integers(1, 4))
def test_confidence_filter_is_relative_within_each_language(confidences, quarters):
    weak = [build_segment(confidence) for confidence in confidences]
    strong = [build_segment(confidence + 0.5, "tsn") for confidence in confidences]
    filter_segments(weak + strong, ConfidenceFilter(quarters / 4))
    kept = sorted(segment.confidence for segment in weak if not segment.drop_reason)
    assert kept == sorted(confidences)[len(confidences) * (4 - quarters) // 4 :]
    assert sum(not segment.drop_reason for segment in strong) == len(kept)


def test_speaking_rate_outliers_and_the_absolute_threshold_drop_segments():
    segments = [build_segment(0.9, character_count=count) for count in (100, 110, 90, 30, 220)] + [build_segment(0.4)]
    filter_segments(segments, ConfidenceFilter(1, min_confidence=0.5))
    expected = [None, None, None, "speaking_rate", "speaking_rate", "low_confidence"]
    assert [segment.drop_reason for segment in segments] == expected


def test_confidence_is_per_character_and_covers_blank_frames(pool):
    clip = Utterance("clip", str(pool / "clip.wav"))

    def compute_for(labels, blank_probability):
        probabilities = np.eye(len(INFO.vocabulary.tokens))[labels] + 1e-9
        probabilities[np.equal(labels, INFO.vocabulary.blank_id), INFO.vocabulary.blank_id] = blank_probability
        backend = SimpleNamespace(batch_frames=1500, frame_s=0.02, log_probs=lambda _: [np.log(probabilities)])
        return transcribe_segments(Recognizer(backend, INFO), [clip])[0].confidence

    labels = [*INFO.vocabulary.encode("ma"), INFO.vocabulary.blank_id]
    assert (compute_for(labels, 0.64), compute_for(labels * 5, 0.64), compute_for(labels, 1)) == (0.8, 0.8, 1)
    assert compute_for(labels[-1:], 1) is None


@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_dev_and_test_audio_of_the_run_is_not_labeled(mock_cli, run, corpus, tmp_path, has_fingerprints):
    run_copy = shutil.copytree(run, tmp_path / "run")
    if has_fingerprints:  # They suffice without the corpus.
        (run_copy / "run.json").write_text((run / "run.json").read_text().replace(str(corpus), "/moved"))
    else:
        (run_copy / FINGERPRINTS_FILE).unlink()
    (tmp_path / "raw").mkdir()
    for name, split in zip("abc", ("train", "dev", "test"), strict=True):
        write_audio(tmp_path / "raw" / f"{name}.mp3", read_corpus([corpus / f"{split}.jsonl"])[0].decode().samples)
    mock_cli(run_copy, tmp_path / "raw", "-o", tmp_path / "out", "-l", "swh")
    assert read_reasons(tmp_path / "out") == {"a.mp3": None, "b.mp3": "held_out", "c.mp3": "held_out"}


def test_stored_test_fingerprints_do_not_count_as_seen_in_evaluation(run, corpus):
    fingerprints = Fingerprints.from_file(run / FINGERPRINTS_FILE)
    assert len(fingerprints.select_role(ROLE_TEST).rows) == 6
    assert fingerprints.find_roles(read_corpus([corpus / "test.jsonl"])[:1]).tolist() == [ROLE_UNSEEN]


@pytest.mark.parametrize("source", ["", "audio"])
def test_dev_and_test_audio_of_the_source_is_not_labeled(corpus, tmp_path, source):
    (directory := tmp_path / "corpus" / "audio").mkdir(parents=True)
    for split in ("train", "dev", "test"):
        write_lines(directory.parent / f"{split}.jsonl", [{"audio": f"audio/{split}-0.wav"}])
        shutil.copy(corpus / "audio" / f"{split}-0.wav", directory)
    label([directory.parent / source], tmp_path / "out")
    assert [name[-11:] for name, reason in read_reasons(tmp_path / "out").items() if reason != "held_out"] == [
        "train-0.wav"
    ]


def test_only_the_segments_that_overlap_an_excluded_range_are_dropped(pool, labeled, tmp_path):
    target = labeled.rows[2]
    row = {"audio": str(pool / "long.wav"), "offset": target["offset"] + 1, "duration": 1.5, "text": "neno"}
    label([pool / "long.wav"], tmp_path / "out", exclude=[str(write_lines(tmp_path / "mine.jsonl", [row]))])
    assert {name: reason for name, reason in read_reasons(tmp_path / "out").items() if reason} == {
        target["id"]: "held_out"
    }


def test_pseudo_labels_are_never_references(cli, labeled, run, corpus, tmp_path):
    message = "is model-written"
    cli("eval", run, labeled.output, error=message)
    cli("score", labeled.output, write_lines(tmp_path / "h.jsonl", labeled.rows), error=message)
    cli("audit", write_lines(tmp_path / "dev.jsonl", labeled.rows), error=message)
    with pytest.raises(DondoError, match=message):
        load_training_corpus(tmp_path, train=str(corpus), dev=str(labeled.output))
    with pytest.raises(DondoError, match="never held out"):
        load_training_corpus(tmp_path, train=str(labeled.output))
    record = cli("prepare", labeled.output, "-o", tmp_path / "again", "--json", "--workers", 1).json()
    assert list(record["splits"]) == ["train"]
    assert all(row.is_pseudo_labeled for row in read_corpus([tmp_path / "again"]))


def test_human_text_supersedes_a_pseudo_label_and_the_card_counts_the_rest(labeled, run, tmp_path):
    corrected = {name: labeled.rows[1][name] for name in ("audio_filepath", "offset", "duration", "language")}
    human = write_lines(tmp_path / "human.jsonl", [corrected | {"text": CORRECTION}])
    dev = write_lines(
        tmp_path / "dev.jsonl", [read_lines(SAMPLE / "dev.jsonl")[0] | {"audio_filepath": str(SAMPLE / "dev.opus")}]
    )
    corpus = load_training_corpus(tmp_path, train=[str(labeled.output), str(human)], dev=str(dev))
    assert [(row["id"], row["reason"]) for row in corpus.dropped] == [(labeled.rows[1]["id"], "duplicate_audio")]

    def render_card(directory):
        return render_model_card("org/name", run / "model", directory, PublisherInfo(), [], has_export=False)

    (tmp_path / "run.json").write_text(json.dumps(read_record(run) | {"data": [corpus.to_json()]}))
    assert f"| Swahili | {len(labeled.rows) - 1} | 0.01 |" in render_card(tmp_path).partition("Model-written rows")[2]
    assert "model-written" not in render_card(run).lower()


def edit_sheet(path, edits):
    """Apply `edits`, a function from the draft to new cells for each row, as a spreadsheet program would."""
    if is_csv := path.suffix == ".csv":
        rows = list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))
    else:
        rows = list(map(list, openpyxl.load_workbook(path).active.values))
    for row, edit in zip(rows[1:], edits, strict=False):
        for name, value in edit(row[rows[0].index("model_draft")]).items():
            row[rows[0].index(name)] = value
    if is_csv:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
    else:
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(path)
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_only_corrected_or_confirmed_review_rows_are_transcripts(cli, labeled, tmp_path, suffix):
    sheet = tmp_path / f"review{suffix}"
    assert write_review_sheet(labeled.result.segments, sheet, labeled.output, 1) == 1
    least_confident = sorted(labeled.rows, key=lambda row: row["confidence"])
    assert [row.id for row in read_corpus([sheet])] == [least_confident[0]["id"]]
    assert write_review_sheet(labeled.result.segments, sheet, labeled.output, 100) == len(labeled.rows) == 4
    edits = [
        lambda draft: {"text": CORRECTION},
        lambda draft: {"draft_is_correct": "Yes"},
        lambda draft: {"text": f"{draft.capitalize()}."},
    ]
    records = edit_sheet(sheet, edits)
    assert [record["id"] for record in records] == [row["id"] for row in least_confident]
    assert all((tmp_path / record["listen"]).is_file() for record in records)
    cli("prepare", sheet, "-o", tmp_path / "out", "--dev-share", 0, "--test-share", 0, "--workers", 1)
    assert [(row.text, row.offset_s, row.is_pseudo_labeled) for row in read_corpus([tmp_path / "out"])] == [
        (CORRECTION, least_confident[0].get("offset"), False),
        (least_confident[1]["text"], least_confident[1].get("offset"), False),
    ]
    with pytest.raises(DondoError, match="was edited"):
        write_review_sheet(labeled.result.segments, sheet, labeled.output, 1)
    assert [bool(row.text) for row in read_corpus([sheet], ReadOptions({"text": "model_draft"}))].count(True) == 1
    edit_sheet(sheet, [lambda draft: {"draft_is_correct": "maybe"}])
    cli("audit", sheet, error="line 2: draft_is_correct is 'maybe'")


def test_review_columns_are_recognized_in_a_retyped_header(tmp_path):
    (sheet := tmp_path / "review.csv").write_text("Audio,Model Draft,Text,Draft Is Correct\na,ja,ja,\nb,ja,,x\n")
    assert [row.text for row in read_corpus([sheet])] == [None, "ja"]


def test_command_writes_a_review_sheet_without_formulas(mock_cli, run, pool, tmp_path):
    manifest = write_lines(tmp_path / "pool.jsonl", [{"audio": str(pool / "clip.wav"), "speaker": "=1+1"}])
    arguments = (run, manifest, "-o", tmp_path / "out", "-l", "swh")
    assert "model-written" in mock_cli(*arguments, "--review", tmp_path / "review.xlsx").out
    assert mock_cli(*arguments, "--review", tmp_path / "review.csv", "--json").json()["kept"] == 1
    assert ",'=1+1," in (tmp_path / "review.csv").read_text(encoding="utf-8")
    cells = openpyxl.load_workbook(tmp_path / "review.xlsx").active[2]
    assert [cell.data_type for cell in cells if cell.value == "=1+1"] == ["s"]
    mock_cli(*arguments, "--review", tmp_path / "review.txt", error=".xlsx or .csv")
    mock_cli(*arguments, "--keep-share", 0, error="keep_share (0.0) is out of range")
    mock_cli(*arguments, "--min-confidence", 1, error="No segment is kept (1 low_confidence)")
