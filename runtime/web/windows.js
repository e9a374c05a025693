// Detect speech with Silero VAD, and split a recording at its pauses into windows of at most 30 s,
// as docs/artifact.md specifies. A frame in this file is a VAD frame.

export const SAMPLE_RATE = 16000;

const VAD_FRAME_SAMPLES = 512; // 32 ms
const VAD_CONTEXT_SAMPLES = 64; // each frame is preceded by the end of the previous one
const VAD_INPUT_SAMPLES = VAD_CONTEXT_SAMPLES + VAD_FRAME_SAMPLES;
const VAD_BATCH_FRAMES = 128; // frames per run, which bounds the graph's memory
const LSTM_STATE_SIZE = 128;

// Automatic gain control: the VAD would miss quiet speech, so it is amplified to TARGET_PEAK.
const TARGET_PEAK = 0.1;
const MIN_ENVELOPE = 0.001; // limits the gain to 100
const ENVELOPE_DECAY = 0.99266; // per frame: 2 dB per second

const SPEECH_THRESHOLD = 0.3;
const MIN_AUDIBLE_PEAK = 1e-4; // -80 dBFS
const MAX_WINDOW_SAMPLES = 30 * SAMPLE_RATE;
const SPEECH_PAD_FRAMES = 31; // 1 s, kept before and after speech
const MAX_PAUSE_FRAMES = 62; // 2 s: a longer pause ends the window
// A window that would be too long is split between its 15th and 28th second.
const MIN_SPLIT_FRAME = 468;
const MAX_SPLIT_FRAME = 875;
// The smoothing kernel is longer than a stop closure, so a split falls between words.
const SMOOTHING_RADIUS_FRAMES = 10;
const ENERGY_EPSILON = 1e-9;

/**
 * @typedef {object} AudioWindow
 * @property {Float32Array} samples A view into the recording.
 * @property {number} startSeconds
 * @property {number} endSeconds
 * @property {number} maxSpeechProb The maximum VAD probability of its frames.
 */

/**
 * Compute the speech probability of each frame.
 *
 * @param {typeof import("onnxruntime-web")} ort
 * @param {import("onnxruntime-web").InferenceSession} vad
 * @param {Float32Array} samples
 * @returns {Promise<Float32Array>}
 */
export async function computeSpeechProbs(ort, vad, samples) {
  const frameCount = Math.ceil(samples.length / VAD_FRAME_SAMPLES);
  const speechProbs = new Float32Array(frameCount);
  const zeroState = new ort.Tensor(new Float32Array(LSTM_STATE_SIZE), [1, 1, LSTM_STATE_SIZE]);
  let lstmState = { hidden: zeroState, cell: zeroState };
  let envelope = 0;
  for (let batchStart = 0; batchStart < frameCount; batchStart += VAD_BATCH_FRAMES) {
    const batchSize = Math.min(VAD_BATCH_FRAMES, frameCount - batchStart);
    const batch = new Float32Array(batchSize * VAD_INPUT_SAMPLES);
    for (let index = 0; index < batchSize; index++) {
      // The first frame's context and the last frame's end lie outside `samples`, and stay zero.
      const inputStart = (batchStart + index) * VAD_FRAME_SAMPLES - VAD_CONTEXT_SAMPLES;
      const leftPadding = Math.max(-inputStart, 0);
      const input = samples.subarray(inputStart + leftPadding, inputStart + VAD_INPUT_SAMPLES);
      const peak = Math.min(computePeak(input), TARGET_PEAK);
      envelope = Math.max(envelope * ENVELOPE_DECAY, peak, MIN_ENVELOPE);
      const amplified = input.map((sample) => (sample * TARGET_PEAK) / envelope);
      batch.set(amplified, index * VAD_INPUT_SAMPLES + leftPadding);
    }
    const frames = new ort.Tensor(batch, [batchSize, VAD_INPUT_SAMPLES]);
    const outputs = await vad.run({ frames, ...lstmState });
    speechProbs.set(outputs.speech.data, batchStart);
    lstmState = { hidden: outputs.next_hidden, cell: outputs.next_cell };
  }
  return speechProbs;
}

/** An iterable of a recording's speech, as {@link AudioWindow}s that do not overlap. */
export class VadSegmenter {
  #samples;
  #speechProbs;

  /**
   * @param {Float32Array} samples
   * @param {Float32Array} speechProbs The result of {@link computeSpeechProbs} for `samples`.
   */
  constructor(samples, speechProbs) {
    this.#samples = samples;
    this.#speechProbs = speechProbs;
  }

  /** @returns {Generator<AudioWindow>} */
  *[Symbol.iterator]() {
    const frameCount = this.#speechProbs.length;
    let previousEndFrame = 0;
    while (true) {
      let onset = previousEndFrame;
      while (onset < frameCount && this.#speechProbs[onset] < SPEECH_THRESHOLD) onset++;
      if (onset >= frameCount) return;

      const startFrame = Math.max(onset - SPEECH_PAD_FRAMES, previousEndFrame);
      const endFrame = this.#findEndFrame(startFrame, onset);
      const samples = this.#sliceFrames(startFrame, endFrame);
      if (computePeak(samples) >= MIN_AUDIBLE_PEAK) {
        const startSample = startFrame * VAD_FRAME_SAMPLES;
        yield {
          samples,
          startSeconds: startSample / SAMPLE_RATE,
          endSeconds: (startSample + samples.length) / SAMPLE_RATE,
          maxSpeechProb: computePeak(this.#speechProbs.subarray(startFrame, endFrame)),
        };
      }
      previousEndFrame = endFrame;
    }
  }

  /** Return the exclusive end of the window from `startFrame`, whose speech begins at `onset`. */
  #findEndFrame(startFrame, onset) {
    let lastSpeechFrame = onset;
    let endFrame;
    for (let frame = onset; frame < this.#speechProbs.length; frame++) {
      if (frame - lastSpeechFrame > MAX_PAUSE_FRAMES) break;
      if (this.#speechProbs[frame] >= SPEECH_THRESHOLD) lastSpeechFrame = frame;
      endFrame = lastSpeechFrame + 1 + SPEECH_PAD_FRAMES;
      if (this.#sliceFrames(startFrame, endFrame).length > MAX_WINDOW_SAMPLES) {
        return this.#findSplitFrame(startFrame + MIN_SPLIT_FRAME, startFrame + MAX_SPLIT_FRAME);
      }
    }
    return endFrame;
  }

  /**
   * Return the center of the longest and quietest pause in [startFrame, endFrame): the frame that
   * minimizes speech probability plus relative energy under a triangular kernel.
   */
  #findSplitFrame(startFrame, endFrame) {
    const energies = [];
    for (let frame = startFrame; frame < endFrame; frame++) {
      energies.push(Math.hypot(...this.#sliceFrames(frame, frame + 1)));
    }
    const meanEnergy = energies.reduce((sum, energy) => sum + energy) / energies.length;
    const activities = energies.map(
      (energy, index) =>
        this.#speechProbs[startFrame + index] + energy / (meanEnergy + ENERGY_EPSILON),
    );
    const radius = SMOOTHING_RADIUS_FRAMES;
    const smoothed = [];
    for (let center = radius; center < activities.length - radius; center++) {
      let activity = 0;
      for (let offset = -radius; offset < radius; offset++) {
        activity += activities[center + offset] * (radius - Math.abs(offset));
      }
      smoothed.push(activity);
    }
    return startFrame + radius + smoothed.indexOf(Math.min(...smoothed));
  }

  #sliceFrames(startFrame, endFrame) {
    return this.#samples.subarray(startFrame * VAD_FRAME_SAMPLES, endFrame * VAD_FRAME_SAMPLES);
  }
}

function computePeak(values) {
  return values.reduce((peak, value) => Math.max(peak, Math.abs(value)), 0);
}
