"""Irregular real-world corpora: every row is either read correctly or reported."""

import json
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import load_speech, read_lines, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.recordings import write_audio
from dondo import DondoError, normalize
from dondo.artifacts.checkpoint import ModelInfo
from dondo.data.prepare import PrepareSettings, prepare_corpus
from dondo.data.readers import ReadOptions, read_corpus
from dondo.data.utterance import ReadFailure
from dondo.text.languages import resolve_language_code
from dondo.text.normalizer import TextRules
from dondo.text.policy import load_policy

ONE_STEP = "stages=[{name: main, learning_rate: 1e-3, steps: 1, evaluations: 1}]"


def read_table(directory, *lines, name="train.csv"):
    (directory / name).write_text("\n".join(lines), encoding="utf-8")
    return read_corpus([directory / name])


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return [str(directory / name) for name in names]


def test_rows_of_other_splits_and_manifests_are_in_the_ledgers(cli, train, own_corpus, train_rows, tmp_path):
    write_lines(own_corpus / "train.jsonl", [train_rows[0] | {"split": "train_extra"}, *train_rows[3:]])
    write_lines(own_corpus / "batch2.jsonl", train_rows[1:5])
    dropped = read_lines(train(ONE_STEP, f"data.train={own_corpus}") / "dropped.jsonl")
    expected = [("train_extra", "other_split"), ("batch2", "other_split"), ("batch2", "other_split")]
    assert [(row["split"], row["reason"]) for row in dropped] == expected
    assert cli("prepare", own_corpus, "-o", tmp_path / "out", "--json").json()["splits"]["other"]["rows"] == 3


ROW_KINDS = st.sampled_from([{}, {"text": ""}, {"text": "saa 3"}, {"audio": "gone.wav"}, {"duration": 0}])


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["train", "dev", "test", "extra"]), st.sampled_from([None, "train_extra"]), ROW_KINDS
        ),
        max_size=8,
    )
)
def test_every_input_row_is_kept_or_in_the_ledger(corpus, cases):
    with tempfile.TemporaryDirectory() as name:
        source, output, manifests = Path(name, "source"), Path(name, "output"), {}
        source.mkdir()
        for index, (manifest, split, changes) in enumerate([("train", None, {}), *cases]):
            (source / f"{index}.wav").symlink_to(corpus / "audio" / f"train-{index}.wav")
            row = {"id": f"u{index}", "audio": f"{index}.wav", "start": 0, "text": "habari za asubuhi", "split": split}
            manifests.setdefault(manifest, []).append(row | changes)
        for manifest, rows in manifests.items():
            write_lines(source / f"{manifest}.jsonl", rows)
        try:
            prepare_corpus(
                PrepareSettings([str(source)], 60, [], 0, 0), output, load_policy(), ReadOptions(), workers=1
            )
        except DondoError as error:
            assert "No row is usable" in str(error)
        ledger = read_lines(output / "ledger.jsonl")
        written = [row["id"] for path in output.glob("*.jsonl") if path.stem != "ledger" for row in read_lines(path)]
    assert sorted(entry["id"] for entry in ledger) == [f"u{index}" for index in range(len(cases) + 1)]
    assert sorted(written) == sorted(entry["id"] for entry in ledger if entry["kept"])
    assert all(entry["kept"] or entry["reason"] for entry in ledger)


@pytest.mark.parametrize(
    ("header", "line", "is_truncated"),
    [
        ("audio,text,note", "b.wav,ndiyo, asante", True),
        ("audio,text,note", "b.wav,ndiyo,asante,", True),
        ("text,audio,note", "ndiyo, asante,b.wav", True),
        ("audio,text,note", 'b.wav,"ndiyo, asante",', False),
        ("audio,text,note", "b.wav, ndiyo, asante", False),
        ("audio,note,text", "b.wav,,ndiyo,", False),
    ],
)
def test_unquoted_comma_does_not_truncate_transcript(tmp_path, header, line, is_truncated):
    last = read_table(tmp_path, header, "x,y,z", line)[-1]
    assert (isinstance(last.audio, ReadFailure) and last.audio.kind == "malformed_row") == is_truncated


@pytest.mark.parametrize(
    ("columns", "scale"),
    [("onset,offset", 1), ("start,stop", 1), ("Begin Time,End Time", 1), ("start_ms,end_ms", 1000)],
)
def test_time_columns_define_segments(tmp_path, columns, scale):
    rows = read_table(
        tmp_path, f"audio,{columns},text", *(f"a.wav,{start * scale},{(start + 2) * scale},ndiyo" for start in (1, 5))
    )
    assert [(row.offset_s, row.duration_s) for row in rows] == [(1, 2), (5, 2)]


def test_segment_without_start_is_malformed(tmp_path):
    assert read_table(tmp_path, "audio,start,end,text", "a.wav,,3,ndiyo")[0].audio.kind == "malformed_row"


@pytest.mark.parametrize(("columns", "error"), [("from,end", "no start times"), ("start,until", "no ends")])
def test_single_time_column_raises(tmp_path, columns, error):
    create_files(tmp_path, "a.wav")
    with pytest.raises(DondoError, match=error):
        read_table(tmp_path, f"audio,{columns},text", "a.wav,1,3,ndiyo", "a.wav,5,7,hapana")


@pytest.mark.parametrize("labels", [(0, 1), (1, 2), ("0.0", "1.0"), ("Left", "Right"), ("A", "B")])
def test_channel_column_selects_channel_per_row(cli, tmp_path, labels):
    channels = load_speech(6)[: 2 * 40_000].reshape(2, -1)
    write_audio(tmp_path / "call.wav", channels)
    texts = ("habari za asubuhi", "nzuri sana asante")
    rows = [{"audio": "call.wav", "channel": label, "text": text} for label, text in zip(labels, texts, strict=True)]
    manifest = write_lines(tmp_path / "corpus" / "train.jsonl", rows)
    cli("prepare", manifest, "-o", tmp_path / "out", "--dev-share", 0, "--test-share", 0)
    for source in (manifest, tmp_path / "out"):
        np.testing.assert_allclose([row.decode().samples for row in read_corpus([source])], channels, atol=1e-4)
    assert len({row.id for row in read_corpus([manifest])}) == 2


def test_ambiguous_or_unrelated_channel_column(tmp_path):
    write_audio(tmp_path / "stereo.wav", np.tile(load_speech(1), (2, 1)))
    write_audio(tmp_path / "mono.wav", load_speech(1))
    stereo, mono = read_table(tmp_path, "audio,channel,text", "stereo.wav,1,a", "mono.wav,1,b")
    assert len(mono.decode().samples) == 16_000
    with pytest.raises(DondoError, match="Write left or right"):
        stereo.decode()
    assert read_table(tmp_path, "audio,channel,text", "stereo.wav,KBC,a")[0].channel is None


@pytest.mark.parametrize("prefix", ["/home/author/data/wav/", "corpus/v2/wav/", "/old/audio/", "C:\\data\\wav\\"])
def test_paths_from_another_machine_are_resolved(tmp_path, prefix):
    expected = create_files(tmp_path, "wav/a.wav", "wav/b.wav")
    assert [row.audio for row in read_table(tmp_path, "audio,text", f"{prefix}a.wav,x", f"{prefix}b.wav,y")] == expected


@pytest.mark.parametrize("name", ["/old/test/1.wav", "test/1.wav"])
def test_missing_file_does_not_resolve_to_another_split(tmp_path, name):
    (present,) = create_files(tmp_path, "train/1.wav")
    assert read_table(tmp_path, "audio,text", f"{name},x")[0].audio != present


def test_stripped_paths_never_map_two_rows_to_one_file(tmp_path):
    (present,) = create_files(tmp_path, "a.wav")
    assert present not in [row.audio for row in read_table(tmp_path, "audio,text", "/x/s1/a.wav,x", "/x/s2/a.wav,y")]


@pytest.mark.parametrize(("on_disk", "in_manifest"), [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize("name", ["gĩkũyũ/mũndũ.wav", "mũndũ"])
def test_file_names_match_in_either_normal_form(tmp_path, on_disk, in_manifest, name):
    expected = create_files(tmp_path, unicodedata.normalize(on_disk, "gĩkũyũ/mũndũ.wav"))
    rows = read_table(tmp_path, "audio,text", f"{unicodedata.normalize(in_manifest, name)},x")
    assert [row.audio for row in rows] == expected


@pytest.mark.parametrize("file_name", ["metadata.json", "test_results.json", "qa_summary.json"])
def test_unrelated_json_file_is_not_a_manifest(tmp_path, file_name):
    (tmp_path / file_name).write_text(json.dumps({"id": "corpus", "clips": 1}))
    (tmp_path / "sentences.csv").write_text("audio,text\na.wav,ndiyo")
    assert [row.text for row in read_corpus([tmp_path])] == ["ndiyo"]


@pytest.mark.parametrize(
    ("names", "code"),
    [(["lg", "lug", "Ganda", "Luganda", "lg_ug", "lug_Latn"], "lug"), (["rw", "Kinyarwanda"], "kin"), (["Dan"], "dnj")],
)
def test_language_aliases_map_to_one_code(names, code):
    assert set(map(resolve_language_code, names)) == {code}


def test_stored_language_name_resolves_from_aliases():
    info = ModelInfo(languages={"lg": 32, "swh": 27}, prefix_frames=1)
    assert {info.resolve_language(name) for name in ("lg", "lug", "Ganda")} == {"lg"}


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("˗Mɛ ꞊ya, kɔ˗.", "dnj", "˗mɛ ꞊ya kɔ˗"),
        ("||Khā !nâ |gam-e #an!", "naq", "ǁkhā ǃnâ ǀgam-e ǂan"),
        ("Karibu!sana | rafiki", "swh", "karibu sana rafiki"),
        ("مـــرحبا \ufefb \ufe8e\ufedf", "ara", "مرحبا لا ال"),
        ("ndiyo [disfluency] kweli", "swh", "ndiyo kweli"),
    ],
)
def test_letters_that_resemble_punctuation_are_kept(text, language, expected):
    assert (normalize(text, language), normalize(expected, language)) == (expected, expected)


def test_stored_text_rules_are_unaffected_by_newer_policy():
    stored = {"name": "standard", "version": 1, "markers": ["cs"], "shared": {}, "languages": {}}
    assert TextRules(stored).normalize("˗mɛ !nâ [disfluency] مـر", "naq") == "mɛ nâ disfluency مـر"
    assert load_policy().policy == "standard-3"
