// Load a JavaScript runtime, and transcribe and time clips with it, under Node or in a page.
// `job` and the result have the fields of `Job` and `JobResult` in worker.py.
// Each loader returns {transcribe(samples, language), version}.

const SAMPLE_RATE = 16000;
const WARM_UP_SAMPLES = 10 * SAMPLE_RATE;

async function loadPhonepruneInPage(job) {
  const ort = await import("/onnxruntime-web/ort.wasm.min.mjs");
  const { Transcriber } = await import("/phoneprune.js");
  ort.env.wasm.numThreads = job.thread_count;
  const transcriber = await Transcriber.load(ort, "/artifact");
  return {
    transcribe: (samples, language) => transcriber.transcribe(samples, { language }),
    version: `onnxruntime-web ${ort.env.versions.web}`,
  };
}

async function loadTransformersInPage(job) {
  const transformers = await import("/transformers.js");
  // By default it fetches ONNX Runtime's WebAssembly files from a CDN.
  const { wasm } = transformers.env.backends.onnx;
  wasm.wasmPaths = Object.fromEntries(
    Object.entries(wasm.wasmPaths).map(([kind, url]) => [kind, `/${url.split("/").pop()}`]),
  );
  wasm.numThreads = job.thread_count;
  transformers.env.localModelPath = "/";
  return loadPipeline(transformers, "artifact", job, {});
}

/** Load the model with `transformers`, the transformers.js module. */
export function loadTransformersInNode(job, transformers) {
  const sessionOptions = { intraOpNumThreads: job.thread_count };
  return loadPipeline(transformers, job.model_directory, job, sessionOptions);
}

async function loadPipeline({ env, pipeline }, modelPath, job, sessionOptions) {
  Object.assign(env, { allowLocalModels: true, allowRemoteModels: false, useBrowserCache: false });
  const recognizer = await pipeline("automatic-speech-recognition", modelPath, {
    dtype: job.runtime_options.dtype,
    session_options: sessionOptions,
  });
  const isMultilingual = recognizer.model.generation_config.is_multilingual;
  return {
    transcribe: (samples, language) => recognizer(samples, isMultilingual ? { language } : {}),
    version: `transformers.js ${env.version}`,
  };
}

export const PAGE_LOADERS = {
  phoneprune: loadPhonepruneInPage,
  transformers: loadTransformersInPage,
};

/** Run `job` with a loader's result. `readSamples(path)` returns a clip as a Float32Array. */
export async function runJob(job, { transcribe, version }, readSamples) {
  if (job.warm_up) {
    const [{ path, language }] = job.clips;
    const samples = await readSamples(path);
    await transcribe(samples.slice(0, WARM_UP_SAMPLES), language);
  }
  const texts = [];
  const latenciesSeconds = [];
  for (const { path, language } of job.clips) {
    const samples = await readSamples(path);
    const startMs = performance.now();
    const { text } = await transcribe(samples, language);
    latenciesSeconds.push((performance.now() - startMs) / 1000);
    texts.push(text.trim());
  }
  return { texts, latencies_seconds: latenciesSeconds, version };
}
