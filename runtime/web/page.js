// The user interface of index.html. Inference runs in worker.js.

import { decodeAudio } from "./phoneprune.js";

const modelHeading = document.getElementById("model");
const controls = document.getElementById("controls");
const fileInput = document.getElementById("file");
const recordButton = document.getElementById("record");
const languageSelect = document.getElementById("language");
const statusLine = document.getElementById("status");
const segmentTable = document.getElementById("segments");

const worker = new Worker("worker.js", { type: "module" });
let isModelLoaded = false;
let recorder = null;

/**
 * Show `message`, and enable the controls that `state` allows.
 *
 * @param {"ready" | "busy" | "recording" | "done" | "error"} state
 * @param {string} message
 */
function setStatus(state, message) {
  statusLine.textContent = message;
  statusLine.dataset.state = state;
  controls.disabled = state === "busy" || !isModelLoaded;
  fileInput.disabled = state === "recording";
}

async function transcribeBlob(blob) {
  segmentTable.replaceChildren();
  setStatus("busy", "Transcribing…");
  try {
    const samples = await decodeAudio(blob);
    worker.postMessage({ samples, language: languageSelect.value }, [samples.buffer]);
  } catch {
    setStatus("error", `This browser cannot decode audio from ${blob.name ?? "the recording"}.`);
  }
}

async function toggleRecording() {
  if (recorder) {
    recorder.stop();
    return;
  }
  setStatus("busy", "Requesting microphone access…");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  recorder = new MediaRecorder(stream);
  recorder.ondataavailable = ({ data }) => {
    stream.getTracks().forEach((track) => track.stop());
    recorder = null;
    recordButton.textContent = "Record";
    transcribeBlob(data);
  };
  recorder.start();
  recordButton.textContent = "Stop";
  setStatus("recording", "Recording…");
}

function showModel({ source, languages, target }) {
  const languageNames = new Intl.DisplayNames("en", { type: "language" });
  languageSelect.append(...languages.map((code) => new Option(languageNames.of(code), code)));
  modelHeading.textContent = source;
  isModelLoaded = true;
  const hint = target === "web" ? "" : " An export with --target web runs much faster here.";
  setStatus("ready", `Ready.${hint}`);
}

function formatTimestamp(seconds) {
  return `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, "0")}`;
}

function showSegment({ start, end, text, looped }) {
  const row = segmentTable.insertRow();
  row.insertCell().textContent = `${formatTimestamp(start)} – ${formatTimestamp(end)}`;
  row.insertCell().textContent = looped ? `${text} [repetition loop truncated]` : text;
}

function showSummary({ text, language, duration, timings }) {
  const totalSeconds = Object.values(timings).reduce((sum, seconds) => sum + seconds);
  const stageTimes = Object.entries(timings).map(
    ([stage, seconds]) => `${stage} ${Math.round(1000 * seconds)} ms`,
  );
  const outcome = text ? `Language: ${language}.` : "No speech.";
  const speed = `${duration.toFixed(1)} s in ${totalSeconds.toFixed(2)} s`;
  setStatus("done", `${outcome} ${speed} (${stageTimes.join(", ")}).`);
}

worker.onerror = () => setStatus("error", "The runtime failed to load.");
worker.onmessage = ({ data }) => {
  if (data.manifest) showModel(data.manifest);
  if (data.segment) showSegment(data.segment);
  if (data.transcript) showSummary(data.transcript);
  if (data.error) setStatus("error", data.error);
};
recordButton.onclick = () =>
  toggleRecording().catch((error) => setStatus("error", `No microphone: ${error.message}`));
fileInput.onchange = () => {
  if (fileInput.files.length > 0) transcribeBlob(fileInput.files[0]);
  fileInput.value = ""; // so that choosing the same file again fires the event
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  const [file] = event.dataTransfer.files;
  if (file && !fileInput.matches(":disabled")) transcribeBlob(file);
};
