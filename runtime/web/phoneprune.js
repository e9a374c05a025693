// Offline speech recognition in a browser, on onnxruntime-web. docs/targets.md shows its use.
// A page needs this file, artifact.js and windows.js, and no other.

import { fetchArtifact } from "./artifact.js";
import { computeSpeechProbs, SAMPLE_RATE, VadSegmenter } from "./windows.js";

const SAMPLES_PER_ENCODER_FRAME = 320; // 20 ms
const BASE_TOKEN_BUDGET = 32; // a window may have this many tokens, plus one per encoder frame

// Whisper's own thresholds.
const LOGPROB_THRESHOLD = -1;
const NO_SPEECH_THRESHOLD = 0.6;
// Stricter no-speech thresholds, because a single word often exceeds Whisper's.
const LIKELY_NO_SPEECH_THRESHOLD = 0.8;
const CERTAIN_NO_SPEECH_THRESHOLD = 0.9;
// Thresholds of a window's maximum VAD probability.
const LIKELY_SPEECH_THRESHOLD = 0.9;
const CERTAIN_SPEECH_THRESHOLD = 0.99;

// A repetition loop is a phrase of at most MAX_REPETITION_PERIOD tokens that occurs at least
// MIN_REPETITION_COUNT times in a row, over at least MIN_REPETITION_TOKENS tokens.
const MAX_REPETITION_PERIOD = 48;
const MIN_REPETITION_COUNT = 3;
const MIN_REPETITION_TOKENS = 24;

const DEFAULT_DECODING_OPTIONS = { fullWindow: false, stopOnRepetition: true };
// Speakers do repeat words, so only the token budget stops the fallback.
const FALLBACK_DECODING_OPTIONS = { fullWindow: true, stopOnRepetition: false };

const REPLACEMENT_CHARACTER = "\ufffd";

/**
 * The text of one window of at most 30 s.
 *
 * @typedef {object} Segment
 * @property {number} start Seconds from the start of the recording.
 * @property {number} end Seconds from the start of the recording.
 * @property {string} text Not trimmed, so that segments can be concatenated.
 * @property {boolean} looped True if the fallback also exhausted its token budget. A repetition
 *   loop at the end of `text` is then truncated.
 */

/**
 * Seconds spent in each stage. `audio` is voice activity detection.
 *
 * @typedef {{audio: number, encoder: number, decoder: number}} Timings
 */

/**
 * @typedef {object} Transcript
 * @property {string} text The segments' texts, concatenated and trimmed.
 * @property {?string} language The requested or detected code; null if none was requested and
 *   there is no speech.
 * @property {Segment[]} segments
 * @property {number} duration The recording's length in seconds.
 * @property {Timings} timings
 */

/**
 * The result of decoding one window.
 *
 * @typedef {object} Hypothesis
 * @property {string} language
 * @property {number[]} tokens Without the start-of-transcript sequence and the end-of-text token.
 * @property {number} avgLogprob
 * @property {number} noSpeechProb
 * @property {"eot" | "length" | "repetition"} finishReason
 */

/**
 * The encoder's outputs: each decoder layer's cross-attention keys and values, and `key_bias`.
 *
 * @typedef {Record<string, import("onnxruntime-web").Tensor>} CrossAttentionCache
 */

/**
 * Decode a file or recording, resample it to 16 kHz, and average its channels.
 *
 * Workers have no audio decoder, so call it on the page's main thread.
 *
 * @param {Blob} blob Audio in any format that the browser decodes.
 * @returns {Promise<Float32Array>} Samples for {@link Transcriber#transcribe}.
 * @throws {DOMException} If the browser cannot decode `blob`.
 */
export async function decodeAudio(blob) {
  const context = new OfflineAudioContext({ length: 1, sampleRate: SAMPLE_RATE });
  const audio = await context.decodeAudioData(await blob.arrayBuffer());
  const samples = new Float32Array(audio.length);
  for (let channel = 0; channel < audio.numberOfChannels; channel++) {
    audio.getChannelData(channel).forEach((sample, index) => {
      samples[index] += sample / audio.numberOfChannels;
    });
  }
  return samples;
}

/** A loaded artifact. Create one with {@link Transcriber.load}. */
export class Transcriber {
  #ort;
  #artifact;
  #queueTail = Promise.resolve();

  /**
   * Fetch an artifact and create its inference sessions.
   *
   * @param {typeof import("onnxruntime-web")} ort The onnxruntime-web module.
   * @param {string | URL} artifactUrl The URL of a `web` or `native` artifact's directory.
   * @returns {Promise<Transcriber>}
   * @throws {Error} If a file is missing or corrupt, or the version or target is unsupported.
   */
  static async load(ort, artifactUrl) {
    const transcriber = new Transcriber();
    transcriber.#ort = ort;
    transcriber.#artifact = await fetchArtifact(ort, artifactUrl);
    return transcriber;
  }

  /**
   * The artifact's parsed manifest.json, whose fields docs/artifact.md lists.
   *
   * @type {object}
   */
  get manifest() {
    return this.#artifact.manifest;
  }

  /**
   * Transcribe a recording of any length.
   *
   * Concurrent calls are queued, because a session runs one inference at a time.
   *
   * @param {Float32Array} samples Mono PCM at 16 kHz, with full scale at 1.
   * @param {object} [options]
   * @param {?string} [options.language] A code such as "ko" or "en-US". By default the language is
   *   detected in the first window that holds speech.
   * @param {(segment: Segment) => void} [options.onSegment] Called as each segment is decoded.
   * @returns {Promise<Transcript>}
   * @throws {TypeError} If `samples` is not a Float32Array.
   * @throws {Error} If the artifact does not support `language`.
   */
  transcribe(samples, options = {}) {
    const transcript = this.#queueTail.then(() => this.#transcribeRecording(samples, options));
    this.#queueTail = transcript.catch(() => {}); // a failed call must not reject the next one
    return transcript;
  }

  async #transcribeRecording(samples, { language: requestedLanguage, onSegment }) {
    if (!(samples instanceof Float32Array)) {
      const type = samples?.constructor?.name ?? samples;
      throw new TypeError(`samples must be a Float32Array, got ${type}`);
    }
    let language = parseLanguage(requestedLanguage, this.manifest.languages);
    const timings = { audio: 0, encoder: 0, decoder: 0 };
    const speechProbs = await timeStage(timings, "audio", () =>
      computeSpeechProbs(this.#ort, this.#artifact.vad, samples),
    );
    const segments = [];
    for (const window of new VadSegmenter(samples, speechProbs)) {
      const hypothesis = await this.#decodeWithFallback(window, language, timings);
      if (!hypothesis) continue;
      language = hypothesis.language;
      const looped = hypothesis.finishReason !== "eot";
      const tokens = looped ? truncateRepetition(hypothesis.tokens) : hypothesis.tokens;
      const text = detokenize(tokens, this.#artifact.vocabulary);
      const segment = { start: window.startSeconds, end: window.endSeconds, text, looped };
      segments.push(segment);
      onSegment?.(segment);
    }
    const text = segments.map((segment) => segment.text).join("");
    const duration = samples.length / SAMPLE_RATE;
    return { text: text.trim(), language, segments, duration, timings };
  }

  /** Return the {@link Hypothesis} of `window`, or null if it holds no speech. */
  async #decodeWithFallback(window, language, timings) {
    const hypothesis = await this.#decode(window, language, DEFAULT_DECODING_OPTIONS, timings);
    if (isHallucination(hypothesis, window)) return null;
    if (hypothesis.finishReason === "eot") return hypothesis;
    return this.#decode(window, hypothesis.language, FALLBACK_DECODING_OPTIONS, timings);
  }

  /** Encode and decode `window`. A null `language` is detected. */
  async #decode(window, language, { fullWindow, stopOnRepetition }, timings) {
    const cache = await timeStage(timings, "encoder", () => this.#runEncoder(window, fullWindow));
    return timeStage(timings, "decoder", async () => {
      language ??= await this.#detectLanguage(cache);
      return this.#runGreedySearch(cache, window, language, stopOnRepetition);
    });
  }

  /** Return the {@link CrossAttentionCache}. `fullWindow` disables padding compression. */
  #runEncoder(window, fullWindow) {
    const { Tensor } = this.#ort;
    return this.#artifact.encoder.run({
      samples: new Tensor(window.samples),
      full_window: new Tensor("bool", [fullWindow], []),
    });
  }

  async #detectLanguage(crossAttentionCache) {
    const { special, languages } = this.manifest;
    if (languages.length === 1) return languages[0];
    const state = new DecoderState(this.#ort, this.#artifact, crossAttentionCache);
    const [logprobs] = await state.runStep([special.start]);
    const languageScores = languages.map((code) => logprobs[special.languages[code]]);
    return languages[findArgmax(languageScores)];
  }

  async #runGreedySearch(crossAttentionCache, window, language, stopOnRepetition) {
    const { special, max_tokens: maxTokens } = this.manifest;
    const sotSequence = buildSotSequence(special, language);
    const tokenBudget = Math.min(
      maxTokens - sotSequence.length,
      BASE_TOKEN_BUDGET + window.samples.length / SAMPLES_PER_ENCODER_FRAME,
    );
    // Prefill. The first position gives the no-speech probability, and the last the first token.
    const state = new DecoderState(this.#ort, this.#artifact, crossAttentionCache);
    const prefillLogprobs = await state.runStep(sotSequence);
    const noSpeechProb = special.no_speech ? Math.exp(prefillLogprobs[0][special.no_speech]) : 0;
    let logprobs = prefillLogprobs.at(-1);

    const tokens = [];
    let sumLogprob = 0;
    while (true) {
      const token = findArgmax(logprobs);
      sumLogprob += logprobs[token];
      const avgLogprob = sumLogprob / (tokens.length + 1);
      const hypothesis = { language, tokens, avgLogprob, noSpeechProb };
      if (token === special.end) return { ...hypothesis, finishReason: "eot" };
      tokens.push(token);
      if (tokens.length >= tokenBudget) return { ...hypothesis, finishReason: "length" };
      if (stopOnRepetition && findRepetitionPeriod(tokens) > 0) {
        return { ...hypothesis, finishReason: "repetition" };
      }
      [logprobs] = await state.runStep([token]);
    }
  }
}

/** One sequence being decoded, with its KV cache. */
class DecoderState {
  #ort;
  #artifact;
  #crossAttentionCache;
  #kvCache = {}; // by the decoder's `past_*` input names
  #offset = 0; // the number of tokens in the KV cache
  #embeddingRowShape; // undefined if the graph does the embedding lookup itself

  constructor(ort, artifact, crossAttentionCache) {
    this.#ort = ort;
    this.#artifact = artifact;
    this.#crossAttentionCache = crossAttentionCache;
    for (const { name, shape } of artifact.decoder.inputMetadata) {
      if (name.startsWith("past_")) {
        const [, headCount, , headSize] = shape;
        this.#kvCache[name] = new ort.Tensor(new Float32Array(), [1, headCount, 0, headSize]);
      } else if (name === "token_codes") {
        this.#embeddingRowShape = shape.slice(2);
      }
    }
  }

  /** Append `tokens` to the KV cache, and return the log probabilities that follow each of them. */
  async runStep(tokens) {
    const inputs = {
      ...this.#crossAttentionCache,
      ...this.#kvCache,
      tokens: this.#createInt64Tensor(tokens, [1, tokens.length]),
      offset: this.#createInt64Tensor([this.#offset], []),
      skip: this.#createInt64Tensor([0], [1]), // compute log probabilities at every position
    };
    if (this.#embeddingRowShape) inputs.token_codes = this.#lookUpEmbeddings(tokens);
    const outputs = await this.#artifact.decoder.run(inputs);
    for (const name of Object.keys(this.#kvCache)) {
      this.#kvCache[name] = outputs[name.replace("past", "present")];
    }
    this.#offset += tokens.length;
    const vocabularySize = outputs.logits.dims.at(-1);
    return tokens.map((_, position) => getRow(outputs.logits.data, position, vocabularySize));
  }

  #lookUpEmbeddings(tokens) {
    const [groupCount, groupBytes] = this.#embeddingRowShape;
    const rowBytes = groupCount * groupBytes;
    const rows = tokens.map((token) => getRow(this.#artifact.embedding, token, rowBytes));
    return new this.#ort.Tensor(concatenateBytes(rows), [1, tokens.length, groupCount, groupBytes]);
  }

  #createInt64Tensor(values, shape) {
    return new this.#ort.Tensor(BigInt64Array.from(values, BigInt), shape);
  }
}

/** Return the primary subtag of the language tag `requested`, or null if none was requested. */
function parseLanguage(requested, supported) {
  if (!requested) return null;
  const [code] = requested.toLowerCase().split(/[-_]/);
  if (!supported.includes(code)) {
    throw new Error(`unsupported language '${requested}': the model supports ${supported}`);
  }
  return code;
}

/** Return the start-of-transcript sequence. An English-only model has no language or task token. */
function buildSotSequence(special, language) {
  if (special.transcribe === null) return [special.start, special.no_timestamps];
  return [special.start, special.languages[language], special.transcribe, special.no_timestamps];
}

/**
 * Return whether `window` holds no speech. The higher its VAD probability, the higher Whisper's
 * no-speech probability has to be.
 */
function isHallucination({ noSpeechProb, avgLogprob, finishReason }, { maxSpeechProb }) {
  const isLowConfidence = avgLogprob < LOGPROB_THRESHOLD || finishReason !== "eot";
  if (maxSpeechProb >= CERTAIN_SPEECH_THRESHOLD) {
    return noSpeechProb > CERTAIN_NO_SPEECH_THRESHOLD && isLowConfidence;
  }
  if (maxSpeechProb >= LIKELY_SPEECH_THRESHOLD) {
    return noSpeechProb > (isLowConfidence ? NO_SPEECH_THRESHOLD : LIKELY_NO_SPEECH_THRESHOLD);
  }
  return noSpeechProb > NO_SPEECH_THRESHOLD || isLowConfidence;
}

/** Return the period of the repetition loop at the end of `tokens`, or 0 if there is none. */
function findRepetitionPeriod(tokens) {
  for (let period = 1; period <= MAX_REPETITION_PERIOD; period++) {
    const suffixLength = Math.max(MIN_REPETITION_COUNT * period, MIN_REPETITION_TOKENS);
    if (suffixLength > tokens.length) break;
    const suffix = tokens.slice(-suffixLength);
    if (suffix.slice(period).every((token, index) => token === suffix[index])) return period;
  }
  return 0;
}

/** Remove a repetition loop from the end of `tokens`, except for the phrase's first occurrence. */
function truncateRepetition(tokens) {
  const period = findRepetitionPeriod(tokens);
  if (period === 0) return tokens;
  let end = tokens.length;
  while (end > period && tokens[end - 1] === tokens[end - 1 - period]) end--;
  return tokens.slice(0, end);
}

/** Return the text of `tokens`, without invalid UTF-8. */
function detokenize(tokens, vocabulary) {
  // Concatenate before decoding: one Hangul syllable or kanji can span several tokens.
  const bytes = concatenateBytes(tokens.map((token) => vocabulary[token]));
  return new TextDecoder().decode(bytes).replaceAll(REPLACEMENT_CHARACTER, "");
}

/** Await `runStage()`, add its duration in seconds to `timings[stage]`, and return its result. */
async function timeStage(timings, stage, runStage) {
  const startMs = performance.now();
  const result = await runStage();
  timings[stage] += (performance.now() - startMs) / 1000;
  return result;
}

function findArgmax(values) {
  let bestIndex = 0;
  for (let index = 1; index < values.length; index++) {
    if (values[index] > values[bestIndex]) bestIndex = index;
  }
  return bestIndex;
}

/** Return a view of one row of a row-major matrix. */
function getRow(matrix, rowIndex, rowLength) {
  return matrix.subarray(rowIndex * rowLength, (rowIndex + 1) * rowLength);
}

function concatenateBytes(arrays) {
  return Uint8Array.from(arrays.flatMap((bytes) => [...bytes]));
}
