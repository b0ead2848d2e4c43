"""The server's page and the audit page in headless Chromium, with a real `dondo serve` that runs the tone model."""

import base64
import os
import random
import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import write_lines
from playwright.sync_api import expect, sync_playwright
from server_clients import run_mock_server
from tones import LateToneModel, build_tone_recognizer

from benchmarks.recordings import write_audio
from benchmarks.serving import encode_pcm
from dondo.data import audit_page
from dondo.decoding.greedy import Word
from dondo.inference.subtitles import format_srt, format_vtt
from dondo.inference.transcript import Transcript

MOCK_MICROPHONE = Path(__file__).with_name("mock_microphone.js").read_text(encoding="utf-8")
BROWSER_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")  # The first is fastest.
BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
PHONE_VIEWPORT = {"width": 320, "height": 568}
TIMEOUT_MS = 60_000
MAX_UPLOAD_MB = 4
BLOCK_SAMPLES = 5120

synthesize = LateToneModel.synthesize
# When this has been streamed, "ab" is final, and "ca bc" is a partial hypothesis that starts at 2.8 s.
SPEECH = synthesize(0.5, "ab", 2.0, "ca", 0.9, "bc", 0.8)
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (executable := next(filter(None, map(shutil.which, BROWSER_NAMES)), None)):
        report = pytest.fail if os.environ.get("DONDO_REQUIRE_BROWSER") else pytest.skip
        report(f"The browser tests need one of {', '.join(BROWSER_NAMES)} on PATH.")
    capture_path = write_audio(tmp_path_factory.mktemp("capture") / "capture.wav", synthesize(0.3, "abc", 0.5))
    flags = [*BROWSER_FLAGS, f"--use-file-for-fake-audio-capture={capture_path}"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable, args=flags) as browser:
        yield browser


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    limits = ("--max-streams", 4, "--max-upload-mb", MAX_UPLOAD_MB)
    with run_mock_server(tmp_path_factory.mktemp("server"), "luo+swh", *limits) as server:
        yield server


@pytest.fixture(scope="module")
def shared_page(browser):
    """One tab for all tests, since a new renderer process costs more than most tests do."""
    context = browser.new_context(permissions=["microphone", "clipboard-read", "clipboard-write"])
    context.set_default_timeout(TIMEOUT_MS)
    context.on("dialog", lambda dialog: dialog.accept())
    page = context.new_page()
    page.set_viewport_size(PHONE_VIEWPORT)
    return page


@pytest.fixture
def page(shared_page, server):
    """The page, newly loaded and signed in. An uncaught JavaScript error fails the test."""
    shared_page.context.set_offline(False)
    shared_page.goto(f"{server.url}/health")
    shared_page.evaluate("sessionStorage.clear()")
    shared_page.goto(f"{server.url}/#token={server.token}")
    expect(get_button(shared_page, "Start speaking")).to_be_visible()
    yield shared_page
    assert shared_page.page_errors() == []


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def get_card(page, index=0):
    return page.locator("article").nth(index)


def write_speech(path, word="abcd"):
    """The tone model needs all four tokens in a file, since features are normalized over it."""
    return write_audio(path, synthesize(1.0, word, 0.5))


def upload_speech(page, tmp_path):
    page.set_input_files("#files", write_speech(tmp_path / "call.wav"))
    expect(page.get_by_label("call.wav").locator(".text")).to_have_text("abcd")
    expect(page.get_by_role("progressbar")).to_have_count(0)


def drop_files(page, paths):
    session = page.context.new_cdp_session(page)
    drag_data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 150, "y": 300, "data": drag_data})
    session.detach()


def start_recording(page):
    """Use the mock microphone, and expose the websocket as `window.socket`."""
    page.evaluate(f"() => {{ {MOCK_MICROPHONE} }}")
    page.evaluate("() => { WebSocket = class extends WebSocket { constructor(url) { window.socket = super(url) } } }")
    get_button(page, "Start speaking").click()
    expect(page.get_by_role("status")).to_have_text("Listening")


def post_audio(page, samples, block_samples=BLOCK_SAMPLES):
    page.evaluate("args => postAudio(...args)", [base64.b64encode(encode_pcm(samples)).decode(), block_samples])


def record_speech(page):
    start_recording(page)
    post_audio(page, SPEECH)
    card = page.locator("article").last
    expect(card.locator(".final")).to_have_text("ab")
    expect(card.locator(".partial")).to_have_text("ca bc")
    return card


def stop_recording(page):
    get_button(page, "Stop").click()
    expect(get_button(page, "Start speaking")).to_be_visible()


def copy_text(page, button):
    page.evaluate("navigator.clipboard.writeText('')")
    button.click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def save_file(card, format_name):
    """Return the download's file name and text."""
    with card.page.expect_download() as download:
        get_button(card, f"Save {format_name}").click()
    return download.value.suggested_filename, download.value.path().read_text(encoding="utf-8")


def assert_cues(card, expected):
    """`expected` maps each cue's text to its start in seconds. The tone model emits 0.1 s late when it streams."""
    cues = re.findall(r"00:00:(\d\d\.\d{3}) --> .*\n(.*)", save_file(card, "VTT")[1])
    assert {text: float(start) for start, text in cues} == pytest.approx(expected, abs=0.15)


def assert_fits_viewport(page):
    overflowing = """[...document.querySelectorAll('body, main, section, .error, button, select, input')]
        .filter(e => e.getBoundingClientRect().right > innerWidth || e.scrollWidth > e.clientWidth + 1 && e.clientWidth)
        .map(e => e.outerHTML.slice(0, 80))"""
    assert page.evaluate(overflowing) == []


@contextmanager
def pause_server(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_microphone_is_transcribed_using_only_the_keyboard(page):
    for _ in range(3):  # The language, Sign out, Start speaking.
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(get_card(page).locator(".text")).to_contain_text("abc")
    page.keyboard.press("Enter")
    expect(get_button(page, "Start speaking")).to_be_focused()
    expect(get_card(page).locator(".final")).to_contain_text("abc")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_blocked_microphone_error_gives_the_remedy(page):
    page.evaluate(
        "() => { navigator.mediaDevices.getUserMedia = () => Promise.reject(new DOMException('', 'NotAllowedError')) }"
    )
    get_button(page, "Start speaking").click()
    expect(page.get_by_role("alert")).to_contain_text("microphone is blocked. Allow it")
    expect(get_button(page, "Start speaking")).to_be_visible()


def test_sign_in_says_where_the_token_is_and_accepts_the_printed_link(page, server):
    assert server.token not in page.url
    get_button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_focused()
    expect(page.get_by_label("Token")).to_have_accessible_description(re.compile("#token=.*dondo serve.*DONDO_TOKEN"))
    page.keyboard.type("wrɔng\n")
    expect(page.get_by_role("alert")).to_contain_text("rejected the token")
    assert_fits_viewport(page)
    page.get_by_label("Token").fill(f"{server.url}/#token={server.token}")
    page.keyboard.press("Enter")
    expect(get_button(page, "Start speaking")).to_be_focused()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_upload_shows_the_servers_progress_and_can_be_cancelled_and_retried(page, server, tmp_path):
    samples = synthesize(*["abcd", 1.9] * 40)
    (budget_file := server.log.with_name("budget")).write_text("2")  # The backend blocks after two batches.
    try:
        page.set_input_files("#files", write_audio(tmp_path / "long.wav", samples))
        expect(get_card(page).locator(".progress")).to_contain_text(re.compile(r"Transcribing [1-8]\d%"))
        assert 0.1 <= page.get_by_role("progressbar").evaluate("bar => bar.value") < 0.9
        get_button(page, "Cancel").click()
        expect(page.get_by_role("alert")).to_have_text("long.wav: The transcription was cancelled.")
        expect(get_card(page).locator(".text")).to_have_text(re.compile(r"^(abcd\s*){1,39}$"))
    finally:
        budget_file.unlink()
    get_button(page, "Retry").click()
    expect(get_card(page).locator(".text")).to_have_text(" ".join(["abcd"] * 40))
    expect(page.get_by_role("progressbar").or_(page.get_by_role("alert"))).to_have_count(0)


def test_failure_after_the_response_headers_is_reported(page, server, tmp_path):
    (budget_file := server.log.with_name("budget")).write_text("fail")
    try:
        page.set_input_files("#files", write_speech(tmp_path / "call.wav"))
        expect(page.get_by_role("alert")).to_contain_text("call.wav: Inference failed")
    finally:
        budget_file.unlink()


def test_upload_shows_the_ratio_of_bytes_sent(page, tmp_path):
    session = page.context.new_cdp_session(page)
    conditions = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 50_000}
    session.send("Network.enable")
    session.send("Network.emulateNetworkConditions", conditions)
    try:
        page.set_input_files("#files", write_audio(tmp_path / "long.wav", np.zeros(100 * 16_000)))
        expect(get_card(page).locator(".progress")).to_contain_text(re.compile(r"Uploading [1-9]\d?%"))
        get_button(page, "Cancel").click()
    finally:
        session.detach()


def test_dropped_files_each_get_a_transcript_and_subtitles_timed_from_zero(page, tmp_path):
    words = ["abcd", "bcda", "cdab", "dabc", "dcba"]  # More files than the server takes at a time.
    paths = [write_speech(tmp_path / f"part.{word}.wav", word) for word in words]
    drop_files(page, paths)
    expect(page.locator(".text")).to_have_text(words)
    expect(page.get_by_role("progressbar")).to_have_count(0)
    for index in (0, 4):
        expected = build_tone_recognizer().transcribe(paths[index])
        assert save_file(get_card(page, index), "SRT") == (f"{paths[index].stem}.srt", format_srt(expected))
    assert copy_text(page, get_button(page, "Copy all")) == "\n\n".join(words)


def test_errors_name_the_file_fit_a_phone_and_do_not_stop_the_queue(page, tmp_path):
    (invalid := tmp_path / f"<img src=x>{'long_name' * 12}.mp3").write_text("not audio")
    (oversized := tmp_path / "oversized.wav").write_bytes(bytes(MAX_UPLOAD_MB * 10**6 + 1))
    (directory := tmp_path / "interviews").mkdir()
    silent = write_audio(tmp_path / "silent.wav", np.zeros(16_000))
    drop_files(page, [invalid, oversized, directory, silent, write_speech(tmp_path / "call.wav")])
    expect(get_card(page, 4).locator(".text")).to_have_text("abcd")
    expected = [
        f"{invalid.name}: Cannot decode the file",
        f"oversized.wav: The file is over the server's limit of {MAX_UPLOAD_MB} MB",
        "interviews: The file cannot be read",
        "silent.wav: No speech",
    ]
    expect(page.get_by_role("alert")).to_contain_text(expected)
    assert_fits_viewport(page)


def test_transcripts_and_language_survive_a_reload(page, tmp_path):
    page.get_by_label("Language").select_option(label="Swahili")
    assert page.get_by_label("Language").evaluate("select => select.selectedIndex") == 1
    upload_speech(page, tmp_path)
    expected = save_file(get_card(page), "SRT")
    record_speech(page)
    assert "language=swh" in page.evaluate("socket.url")
    page.reload()
    expect(page.locator("#language option:checked")).to_have_text("Swahili")
    expect(page.locator(".text")).to_have_text(["abcd", "ab ca bc"])
    expect(page.get_by_role("alert")).to_contain_text("reloaded before this transcript was complete")
    assert save_file(get_card(page), "SRT") == expected
    get_button(get_card(page), "Clear").click()
    page.reload()
    expect(page.locator("h2")).to_have_text([re.compile("Recording at")])


def test_transcripts_survive_signing_in_again_after_the_token_changes(page, server, tmp_path):
    upload_speech(page, tmp_path)
    page.evaluate("sessionStorage.setItem('dondo:token', JSON.stringify('expired'))")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("rejected the token")
    assert save_file(get_card(page), "TXT") == ("call.txt", "abcd\n")
    page.get_by_label("Token").fill(server.token)
    get_button(page, "Sign in").click()
    expect(get_button(page, "Start speaking")).to_be_visible()
    expect(page.locator(".text")).to_have_text("abcd")


def test_full_storage_is_reported(page, tmp_path):
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError') } }")
    upload_speech(page, tmp_path)
    expect(page.get_by_role("alert")).to_contain_text("call.wav: The browser's storage is full")


def test_sign_out_leaves_nothing_for_the_next_user_in_any_tab(page, server, tmp_path):
    upload_speech(page, tmp_path)
    page.reload()
    with page.context.expect_page() as popup:
        page.evaluate("() => { open(location.href) }")  # Like a duplicated tab, it gets a copy of sessionStorage.
    with popup.value as other_page:
        expect(get_button(other_page, "Start speaking")).to_be_visible()
        expect(other_page.locator(".text")).to_have_text("abcd")
        page.bring_to_front()
        record_speech(page)
        get_button(get_card(page), "Clear").click()  # Undo must not restore it either.
        get_button(page, "Sign out").click()
        page.wait_for_function("() => socket.readyState === WebSocket.CLOSED")
        for tab in (page, other_page):
            expect(tab.get_by_role("button")).to_have_text(["Sign in"])
            expect(tab.get_by_label("Token")).to_have_value("")
            tab.reload()
            expect(tab.get_by_label("Token")).to_be_visible()
            assert tab.evaluate("sessionStorage.length + localStorage.length") == 0
    page.goto(f"{server.url}/#token={server.token}")
    expect(get_button(page, "Start speaking")).to_be_visible()
    expect(page.locator("article")).to_have_count(0)


def test_copy_and_save_include_the_partial_words(page):
    card = record_speech(page)
    assert copy_text(page, get_button(card, "Copy")) == "ab\n\nca bc"
    assert_cues(card, {"ab": 0.5, "ca": 2.8, "bc": 4.0})


def test_copy_works_without_the_clipboard_api(page, tmp_path):
    upload_speech(page, tmp_path)
    page.evaluate("() => { window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard }")
    page.evaluate("clipboard.writeText('')")
    get_button(page, "Copy").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    assert page.evaluate("clipboard.readText()") == "abcd"


def test_clear_removes_the_partial_words_and_keeps_later_times(page):
    card = record_speech(page)
    get_button(card, "Clear").click()
    expect(card.locator(".text")).to_have_text("")
    post_audio(page, synthesize("cb", 0.3))
    stop_recording(page)
    assert_cues(card, {"cb": 5.1})
    get_button(card, "Clear").click()
    assert_cues(record_speech(page), {"ab": 0.5, "ca": 2.8, "bc": 4.0})


def test_clear_can_be_undone_with_the_keyboard(page, tmp_path):
    upload_speech(page, tmp_path)
    record_speech(page)
    assert_fits_viewport(page)
    get_button(page, "Clear all").click()
    expect(page.locator(".text")).to_have_text([""])
    assert_fits_viewport(page)
    page.keyboard.press("Enter")
    expect(page.locator(".text")).to_have_text(["abcd", "ab ca bc"])
    expect(page.locator("h2")).to_contain_text(["call.wav", "Recording"])


def test_lost_connection_keeps_words_and_times_and_buttons_work_with_the_server_down(page, tmp_path):
    card = record_speech(page)
    page.context.set_offline(True)
    page.evaluate("socket.dispatchEvent(new CloseEvent('close', {code: 1006}))")  # Going offline does not close it.
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
    assert copy_text(page, get_button(card, "Copy")) == save_file(card, "TXT")[1].strip() == "ab\n\nca bc"
    assert_cues(card, {"ab": 0.5, "ca": 2.8, "bc": 4.0})
    get_button(card, "Clear").click()
    page.set_input_files("#files", write_speech(tmp_path / "call.wav"))
    expect(page.get_by_role("alert")).to_have_text(re.compile("^call.wav: The server cannot be reached"))
    page.context.set_offline(False)
    assert_cues(record_speech(page), {"ab": 0.5, "ca": 2.8, "bc": 4.0})


def test_second_click_on_stop_loses_nothing(page, server):
    card = record_speech(page)
    with pause_server(server):
        post_audio(page, synthesize("cb"))
        for _ in range(2):
            page.click("#speak", force=True)
        expect(page.get_by_role("status")).to_have_text("Finishing…")
    expect(card.locator(".final")).to_have_text("ab ca bc cb")
    expect(get_button(page, "Start speaking")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    # If the server finishes between the two clicks of a double click, the second must not start a recording.
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.locator("#speak").text_content() == "Start speaking"


def test_reply_timeout_ends_the_recording_and_keeps_its_words(page, server):
    page.evaluate("""() => {
        const setRealTimeout = setTimeout;
        window.setTimeout = (callback, ms, ...args) => {
            if (ms !== 30000) return setRealTimeout(callback, ms, ...args);
            window.expireReplyTimer = () => callback(...args);
        };
    }""")
    card = record_speech(page)
    with pause_server(server):
        get_button(page, "Stop").click()
        page.evaluate("expireReplyTimer()")
        expect(get_button(page, "Start speaking")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
    expect(card.locator(".final")).to_have_text("ab ca bc")


def test_backlog_stops_the_recording_and_is_still_transcribed(page, server):
    start_recording(page)
    post_audio(page, synthesize(0.3, "ba", 0.8))
    expect(get_card(page).locator(".text")).to_have_text("ba")
    with pause_server(server):
        post_audio(page, SPEECH, block_samples=400)
        expect(page.get_by_role("alert")).to_contain_text("slower than real time")
    expect(get_card(page).locator(".final")).to_have_text("ba ab ca bc")


def test_page_subtitles_equal_those_of_the_python_formatter(page):
    generator, words, end_s = random.Random(0), [], 3500.0
    for _ in range(1000):
        start_s = round(end_s + generator.choice([0, 0, 0, 0, 0.02, 0.3, 0.8, generator.random()]), 3)
        end_s = round(start_s + generator.choice([0.02, 0.2, 0.2, 1.5 * generator.random()]), 3)
        text = "".join(generator.choices("abɛɔ̃𞤢-'<>{}&", k=generator.choice([1, 2, 3, 5, 5, 8, 8, 13, 45])))
        words.append(Word(text, start_s, end_s))
    words.append(Word("a", end_s + 2, end_s + 2.25))  # The duration limits this cue.
    script = "args => import('./formats.js').then(module => [module.formatSrt(...args), module.formatVtt(...args)])"
    page_words = [{"word": word.text, "start": word.start_s, "end": word.end_s} for word in words]
    for duration_s in (None, end_s + 2.5):
        transcript = Transcript("", None, tuple(words), duration_s=duration_s)
        assert page.evaluate(script, [page_words, duration_s]) == [format_srt(transcript), format_vtt(transcript)]


@pytest.mark.parametrize(("max_listed_rows", "listed_count"), [(1000, 12), (8, 8)])
def test_audit_page_lists_dropped_rows_or_counts_the_rest(
    shared_page, cli, tmp_path, monkeypatch, max_listed_rows, listed_count
):
    monkeypatch.setattr(audit_page, "MAX_LISTED_ROWS", max_listed_rows)
    rows = [{"audio": f"missing-{index}.wav", "text": f"neno {index}", "language": "swh"} for index in range(12)]
    cli("audit", write_lines(tmp_path / "train.jsonl", rows), "--workers", 1, "--html", tmp_path / "audit.html")
    shared_page.goto((tmp_path / "audit.html").as_uri())
    missing, digits = (shared_page.locator("details", has_text=f"12 × {kind}") for kind in ("missing_audio", "digits"))
    for finding in (missing, digits):
        finding.locator("summary").press("Enter")
    assert missing.locator(".text").all_inner_texts() == [row["text"] for row in rows[:listed_count]]
    expected = [f"{12 - listed_count} more dropped for this reason"] if listed_count < 12 else []
    assert [text.split(".")[0] for text in missing.locator(".more").all_inner_texts()] == expected
    expect(digits.locator(".text")).to_have_count(5)
    expect(digits.locator(".more")).to_contain_text("7 more with this finding")
    assert_fits_viewport(shared_page)
