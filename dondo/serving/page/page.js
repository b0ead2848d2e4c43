// The entry point, which connects the page's controls to the session, the recorder and the uploader.
import { addClickHandler, getElement, reportErrors, showError, showStatus } from "./dom.js";
import { getSelectedLanguage } from "./languages.js";
import { Recorder } from "./recorder.js";
import { Session } from "./session.js";
import { TranscriptList } from "./transcript-list.js";
import { Uploader } from "./uploader.js";

const RECORDER_STATUSES = {
  idle: "",
  starting: "Opening the microphone…",
  listening: "Listening",
  finishing: "Finishing…",
};

const session = new Session();
const transcriptList = new TranscriptList();
const recorder = new Recorder();
const uploader = new Uploader(() => session.client);
const speakButton = getElement("speak");

function renderControls() {
  const isSignedIn = session.state === "signed-in";
  const isRecording = recorder.state !== "idle";
  const hasTranscripts = transcriptList.transcripts.length > 0;
  const hadFormFocus = getElement("sign-in").contains(document.activeElement);
  const wasFormHidden = getElement("sign-in").hidden;
  getElement("sign-in").hidden = session.state !== "signed-out";
  getElement("sign-out").hidden = !isSignedIn && !hasTranscripts;
  getElement("controls").hidden = !isSignedIn && !isRecording;
  getElement("language-field").hidden = !isSignedIn;
  getElement("language").disabled = isRecording;
  getElement("hint").hidden = !isSignedIn || hasTranscripts;
  getElement("level").hidden = recorder.state !== "listening";
  speakButton.textContent = isRecording ? "Stop" : "Start speaking";
  speakButton.classList.toggle("live", isRecording);
  speakButton.ariaDisabled = String(recorder.state === "finishing"); // `disabled` would drop the keyboard focus.
  if (isSignedIn && hadFormFocus) speakButton.focus();
  else if (wasFormHidden && !getElement("sign-in").hidden) getElement("token").focus();
}

function addFiles(files) {
  if (!files.length) return;
  if (session.state !== "signed-in") return showError("Sign in before you add files.");
  showError("");
  transcriptList.add(Array.from(files, (file) => uploader.addFile(file, getSelectedLanguage())));
}

for (const source of [session, transcriptList, recorder]) source.addEventListener("change", renderControls);
recorder.addEventListener("change", () => showStatus(RECORDER_STATUSES[recorder.state]));
recorder.addEventListener("level", () => (getElement("level").value = recorder.level));
session.addEventListener("signout", () => {
  recorder.stop();
  for (const transcript of transcriptList.transcripts) transcriptList.remove(transcript);
  showError("");
  showStatus("");
});

addClickHandler(speakButton, () => {
  if (recorder.state !== "idle") recorder.stop();
  else reportErrors(() => recorder.record(session.client, getSelectedLanguage(), transcriptList));
});
addClickHandler(getElement("choose"), () => getElement("files").click());
addClickHandler(getElement("sign-out"), () => {
  if (!transcriptList.transcripts.length || confirm("Sign out, and delete the transcripts from this browser?")) {
    session.signOut();
  }
});
getElement("files").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = ""; // So that choosing the same file again is a change.
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") addFiles(event.dataTransfer.files);
};
addEventListener("beforeunload", (event) => {
  if (transcriptList.transcripts.some((transcript) => transcript.abortController)) event.preventDefault();
});
session.start();
