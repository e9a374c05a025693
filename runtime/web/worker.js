// The Web Worker that runs the page's Transcriber off the main thread.
// It receives {samples, language}, and posts {manifest}, {segment}, {transcript} or {error}.

import * as ort from "./onnxruntime-web/ort.wasm.min.mjs";
import { Transcriber } from "./phoneprune.js";

const MAX_THREADS = 4;

function postError(error) {
  postMessage({ error: error.message ?? String(error) });
}

function serveRequests(transcriber) {
  const onSegment = (segment) => postMessage({ segment });
  onmessage = ({ data: { samples, language } }) =>
    transcriber
      .transcribe(samples, { language, onSegment })
      .then((transcript) => postMessage({ transcript }), postError);
  postMessage({ manifest: transcriber.manifest });
}

ort.env.wasm.numThreads = Math.min(navigator.hardwareConcurrency, MAX_THREADS);
Transcriber.load(ort, "artifact").then(serveRequests, postError);
