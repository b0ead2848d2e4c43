"""Pairing recordings with transcripts in the field layouts. `test_readers` has a round trip through each layout."""

import json
from pathlib import Path

import pytest
from praatio.textgrid import IntervalTier, Textgrid
from pympi import Eaf

from dondo.data.readers import ReadOptions
from dondo.data.readers.untranscribed import read_corpus_or_audio, read_untranscribed
from dondo.errors import DondoError

LINK = "/sdcard/{} (line {}) ; /sdcard/s_elicit/{}\n".format


@pytest.fixture
def read_files(tmp_path):
    """Write empty recordings and text files, and return each row's audio (or failure kind) and text."""

    def write_and_read(recordings, texts, source="", fields=("text",), **columns):
        for name, content in (dict.fromkeys(recordings.split(), "") | texts).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            (
                Path(row.audio).relative_to(tmp_path).as_posix() if isinstance(row.audio, str) else row.audio.kind,
                *(getattr(row, name) for name in fields),
            )
            for row in read_corpus_or_audio([str(tmp_path / source)], ReadOptions(columns))
        ]

    return write_and_read


@pytest.mark.parametrize(
    ("recordings", "texts", "expected"),
    [
        (
            "a.1.wav b.wav c.wav",
            {"a.1.txt": "\ufeffmoja\r\nmbili\r\n", "b.TXT": "tatu".encode("utf-16"), "README.txt": "Notes"},
            [("a.1.wav", "moja mbili"), ("malformed_row", None), ("b.wav", None), ("c.wav", None)],
        ),
        (
            "wav/s1/1.wav wav/s2/1.wav",
            {"txt/s1/1.txt": "moja", "txt/s2/1.txt": "mbili"},
            [("wav/s1/1.wav", "moja"), ("wav/s2/1.wav", "mbili")],
        ),
        ("s1/1.wav s2/2.wav", {"s2/1.txt": "moja", "s2/2.txt": "mbili"}, [("s2/2.wav", "mbili"), ("s1/1.wav", None)]),
        (
            "s1/1.wav s1/2.wav s2/1.wav",
            {"s2/list.txt": "1 moja: a\n2 mbili\n"},
            [("s2/1.wav", "moja: a"), ("missing_audio", "mbili"), ("s1/1.wav", None), ("s1/2.wav", None)],
        ),
        (
            "s1/1.wav s2/2.wav",
            {"list.txt": "C:\\x\\s1\\1.wav|moja|\nC:\\x\\s1\\2.wav|mbili\ns2/2|a|b"},
            [("s1/1.wav", "moja"), ("missing_audio", "mbili"), ("malformed_row", "a"), ("s2/2.wav", None)],
        ),
        (
            "a1.wav a2.wav",
            {"list.txt": "a1 moja\nna mbili\na2 tatu\na3 nne"},
            [("malformed_row", "moja"), ("a2.wav", "tatu"), ("missing_audio", "nne"), ("a1.wav", None)],
        ),
        ("a.wav", {"list.txt": "id|speaker|text\na|s1|moja"}, [("a.wav", "moja")]),
        ("a.wav", {"list.txt": "a\tmoja", "utt2spk.txt": "a s1", "speakers.csv": "name,age\nx,1"}, [("a.wav", "moja")]),
        (
            "0.wav 1.wav 2.wav",
            {
                "s_linker.txt": LINK("p.txt", 1, "0.wav") * 2 + LINK("p.txt", 2, "1.wav") + LINK("p.txt", 3, "2.wav"),
                "session.txt": "moja ## one\n## mbili\n\ntatu ##",
                "linker.txt": "0.wav:line 7",
            },
            [("0.wav", "moja"), ("1.wav", "mbili"), ("malformed_row", None), ("2.wav", None)],
        ),
        (
            "x/0.wav x/1.wav",
            {"linker.txt": "0.wav:line 2\n1.wav:line 1", "raw_text_file.txt": "moja ##\nmbili ##\n"},
            [("x/0.wav", "mbili"), ("x/1.wav", "moja")],
        ),
    ],
)
def test_recordings_get_only_their_own_transcripts(read_files, recordings, texts, expected):
    assert read_files(recordings, texts) == expected


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"text.txt": "a moja", "english.txt": "a one"}, "english.txt:1 and .*text.txt:1 give different transcripts"),
        ({"text/a.txt": "moja", "english/a.txt": "one"}, "give different transcripts"),
        ({"text.txt": "a moja\na mbili"}, "2 different transcripts"),
        ({"metadata.csv": "a|s1|moja"}, "3 fields .* --column text=2"),
        ({"linker.txt": "a.wav:line 1\nb.wav:line 1", "raw_text_file.txt": "x ##\ny ##"}, "line numbers repeat"),
        ({"linker.txt": "a.wav:line 1\nb.wav:line 2", "raw_text_file.txt": "x\ny\nz"}, "has 3 regular lines"),
        ({"s_linker.txt": LINK("p.txt", 1, "a.wav")}, "p.txt, which is missing"),
        ({"s_linker.txt": LINK("p.txt", 1, "a.wav"), "1/p.txt": "x ##", "2/p.txt": "y ##"}, "could be"),
        ({"wav/a.txt": "ĩ".encode("utf-16")}, "a.txt is not UTF-8"),
        ({"a.eaf": "<ANNOTATION_DOCUMENT"}, "Cannot parse"),
        ({"a.TextGrid": "moja"}, "Cannot parse"),
        ({"cuts.jsonl": '{"type": "MonoCut", "supervisions": [{}]}'}, "not a valid lhotse manifest"),
    ],
)
def test_ambiguous_layout_raises_even_in_an_audit(read_files, texts, message):
    with pytest.raises(DondoError, match=message):
        read_files("wav/a.wav wav/b.wav", texts)


def test_list_fields_and_split_lists_are_applied(read_files):
    texts = {"all.txt": "a|s1|moja\nb|s2|mbili"}
    assert read_files("a.wav b.wav", texts, "all.txt", ("text", "speaker"), text="3", speaker="2") == [
        ("a.wav", "moja", "s1"),
        ("b.wav", "mbili", "s2"),
    ]
    texts = {"all.txt": "a moja\nb mbili", "train.txt": "a moja", "test.txt": "b.wav"}
    assert read_files("", texts, fields=("text", "split")) == [("a.wav", "moja", "train"), ("b.wav", "mbili", "test")]


def test_pseudo_labeling_reads_every_recording_and_no_text(read_files, tmp_path):
    read_files("a.wav b.wav", {"a.txt": "moja"})
    assert [(row.id, row.text) for row in read_untranscribed(str(tmp_path), ReadOptions())] == [
        ("a.wav", None),
        ("b.wav", None),
    ]


def test_elan_uses_the_linked_recording_its_origin_and_each_speaker(read_files, tmp_path):
    document = Eaf()
    document.add_linked_file("file:///D:/field/day%201.wav", mimetype="audio/x-wav", time_origin="500")
    for name, start_ms, text in (("Amina", 1000, "moja"), ("Otieno", 2500, "mbili\n tatu"), ("English", 1000, "one")):
        document.add_tier(name)
        document.add_annotation(name, start_ms, start_ms + 1250, text)
    document.to_file(str(tmp_path / "story.eaf"))
    with pytest.raises(DondoError, match="Its tiers are: Amina, Otieno, English"):
        read_files("story.wav", {"day 1.wav": ""})
    assert read_files("", {}, "story.eaf", ("text", "speaker", "offset_s", "duration_s"), text="Amina,Ot*") == [
        ("day 1.wav", "moja", "Amina", 1.5, 1.25),
        ("day 1.wav", "mbili tatu", "Otieno", 3.0, 1.25),
    ]


def test_textgrid_may_be_utf16_and_a_lone_translation_is_not_a_transcript(read_files, tmp_path):
    grid = Textgrid(0, 3)
    grid.addTier(IntervalTier("Mary", [(0.5, 1, 'ɛ "ɔ"'), (2, 3, "ĩ")], 0, 3))
    grid.save(str(path := tmp_path / "a.TextGrid"), "long_textgrid", includeBlankSpaces=True)
    content = path.read_text(encoding="utf-8")
    rows = read_files("a.wav", {"a.TextGrid": content.encode("utf-16")}, fields=("text", "offset_s"))
    assert rows == [("a.wav", 'ɛ "ɔ"', 0.5), ("a.wav", "ĩ", 2)]
    with pytest.raises(DondoError, match="no tier that is clearly the transcript"):
        read_files("", {"a.TextGrid": content.replace("Mary", "translation")})


def test_lhotse_cut_times_channels_and_sources(read_files):
    def build_cut(name, source_type="file", **recording):
        recording |= {"duration": 60, "sources": [{"type": source_type, "channels": [0, 1], "source": "a.wav"}]}
        supervision = {"id": name, "start": 1.5, "duration": 2, "channel": 1, "text": name}
        return json.dumps({"type": "MonoCut", "start": 10, "recording": recording, "supervisions": [supervision]})

    cuts = [
        build_cut("a"),
        build_cut("b", "command"),
        build_cut("c", "url"),
        build_cut("d", transforms=[{"name": "Speed"}]),
    ]
    rows = read_files("a.wav", {"cuts.jsonl": "\n".join(cuts)}, fields=("offset_s", "duration_s", "channel"))
    assert rows[0] == ("a.wav", 11.5, 2, 1)
    assert [row[0] for row in rows[1:]] == ["command_entry", "missing_audio", "malformed_row"]


def test_spontaneous_speech_keeps_reported_and_unassigned_rows_out_of_train(read_files):
    lines = [f"s\t{name}\t{name}.mp3\tmoja\tRuuli\t{split}" for name, split in enumerate(["train", "train", "", "dev"])]
    texts = {
        "ss-corpus-ruc.tsv": "\n".join(["client_id\taudio_id\taudio_file\ttranscription\tlanguage\tsplit", *lines]),
        "ss-reported-audios-ruc.tsv": "client_id\taudio_id\treason\ns\t1\tother\ns\t3\tother",
    }
    rows = read_files(" ".join(f"audios/{name}.mp3" for name in range(4)), texts, fields=("split", "language"))
    splits = ["train", "reported", "unassigned", "dev"]
    assert rows == [(f"audios/{name}.mp3", split, "ruc") for name, split in enumerate(splits)]
