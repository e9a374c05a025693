// Fetch an artifact, and load its manifest, inference sessions and vocabulary.

import { expandRecords, getCachedExpansion } from "./expansion.js";

const FORMAT_VERSIONS = [1, 2];
const SUPPORTED_TARGETS = ["web", "native"];
const GZIP_MAGIC = [0x1f, 0x8b, 0x08];
const LOG_SEVERITY_ERROR = 3;
// Inflated, tokens.bin holds the token count, each token's length, and then the tokens' bytes.
const COUNT_FIELD_BYTES = Uint32Array.BYTES_PER_ELEMENT;
const LENGTH_FIELD_BYTES = Uint16Array.BYTES_PER_ELEMENT;

/**
 * @typedef {object} Artifact
 * @property {object} manifest The parsed manifest.json.
 * @property {import("onnxruntime-web").InferenceSession} encoder
 * @property {import("onnxruntime-web").InferenceSession} decoder
 * @property {import("onnxruntime-web").InferenceSession} vad
 * @property {?Uint8Array} embedding The quantized token embedding, if the host does the lookup.
 * @property {Uint8Array[]} vocabulary The bytes of each token id.
 */

/**
 * @typedef {object} ArtifactFile
 * @property {string} url
 * @property {Uint8Array} bytes
 * @property {boolean} isSizeKnown False if the response hid the file's size on the server.
 */

/**
 * Fetch and load an artifact.
 *
 * @param {typeof import("onnxruntime-web")} ort
 * @param {string | URL} artifactUrl The URL of the artifact's directory.
 * @returns {Promise<Artifact>}
 */
export async function fetchArtifact(ort, artifactUrl) {
  const baseUrl = String(artifactUrl).replace(/\/$/, "");
  const manifestFile = await fetchFile(`${baseUrl}/manifest.json`);
  const manifest = JSON.parse(new TextDecoder().decode(manifestFile.bytes));
  if (!FORMAT_VERSIONS.includes(manifest.version) || !SUPPORTED_TARGETS.includes(manifest.target)) {
    throw new Error(
      `${artifactUrl} has format version ${manifest.version} and target ${manifest.target}: ` +
        `expected version ${FORMAT_VERSIONS.join(" or ")} and target ${SUPPORTED_TARGETS.join(" or ")}`,
    );
  }
  const files = {};
  await Promise.all(
    Object.entries(manifest.files).map(async ([name, { bytes: expectedSize }]) => {
      files[name] = await fetchFile(`${baseUrl}/${name}`, expectedSize);
    }),
  );
  const embeddingOffset = manifest.token_codes;
  const weights = manifest.expanded_bytes
    ? await expandWeights(ort, files["weights.gz"], manifest.expanded_bytes)
    : files["weights.bin"].bytes;
  return {
    manifest,
    encoder: await createSession(ort, files, weights, "encoder"),
    decoder: await createSession(ort, files, weights, "decoder"),
    vad: await createSession(ort, files, weights, "voice"),
    embedding: embeddingOffset === null ? null : weights.subarray(embeddingOffset),
    vocabulary: parseVocabulary(await inflate(files["tokens.bin"].bytes, "deflate")),
  };
}

/** Return the {@link ArtifactFile} at `url`, and check its size if `expectedSize` is given. */
async function fetchFile(url, expectedSize) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot fetch ${response.url}: status ${response.status}`);
  const bytes = new Uint8Array(await response.arrayBuffer());
  const storedSize = getStoredSize(url, response, bytes);
  const isSizeKnown = storedSize !== null;
  if (isSizeKnown && expectedSize && storedSize !== expectedSize) {
    throw createCorruptFileError(response.url);
  }
  return { url, bytes, isSizeKnown };
}

/**
 * Return the size of a file on the server, or null if the response does not state it.
 *
 * fetch() inflates a .gz file that is sent with `Content-Encoding: gzip`, as Vite sends it, and
 * does so without an error if the file is truncated. Cross-origin responses hide that header.
 */
function getStoredSize(url, response, bytes) {
  if (!url.endsWith(".gz") || isGzip(bytes)) return bytes.length;
  const length = response.headers.get("Content-Length");
  const encoding = response.headers.get("Content-Encoding") ?? "gzip";
  return length !== null && encoding === "gzip" ? Number(length) : null;
}

/** Return the content of weights.bin, from the {@link ArtifactFile} weights.gz. */
function expandWeights(ort, file, sizeBytes) {
  return getCachedExpansion(file, sizeBytes, async () => {
    const records = await inflateFile(file);
    return expandRecords(ort, records, sizeBytes).catch((error) => {
      const isOutOfBounds = error instanceof RangeError && !/alloc/i.test(error.message);
      throw isOutOfBounds ? createCorruptFileError(file.url, error) : error;
    });
  });
}

async function createSession(ort, files, weights, graphName) {
  const externalData = [{ path: "weights.bin", data: weights }];
  const packedFile = files[`${graphName}.weights.gz`]; // format 1 only
  if (packedFile) {
    externalData.push({ path: `${graphName}.weights`, data: await inflateFile(packedFile) });
  }
  try {
    return await ort.InferenceSession.create(files[`${graphName}.onnx`].bytes, {
      externalData,
      logSeverityLevel: LOG_SEVERITY_ERROR,
      enableCpuMemArena: true,
      extra: { optimization: { disable_specified_optimizers: "SkipLayerNormFusion" } },
    });
  } catch (error) {
    // ONNX Runtime checks that each tensor lies within its file, which catches a truncation.
    if (packedFile && !packedFile.isSizeKnown && /out of bounds/i.test(error.message)) {
      throw createCorruptFileError(packedFile.url, error);
    }
    throw error;
  }
}

/** Split the inflated tokens.bin into the bytes of each token. */
function parseVocabulary(bytes) {
  const view = new DataView(bytes.buffer);
  const isLittleEndian = true;
  const tokenCount = view.getUint32(0, isLittleEndian);
  const vocabulary = [];
  let offset = COUNT_FIELD_BYTES + LENGTH_FIELD_BYTES * tokenCount;
  for (let token = 0; token < tokenCount; token++) {
    const length = view.getUint16(COUNT_FIELD_BYTES + LENGTH_FIELD_BYTES * token, isLittleEndian);
    vocabulary.push(bytes.subarray(offset, offset + length));
    offset += length;
  }
  return vocabulary;
}

/** Return the content of a .gz {@link ArtifactFile}, which fetch() may have inflated already. */
async function inflateFile({ url, bytes }) {
  try {
    return isGzip(bytes) ? await inflate(bytes, "gzip") : bytes;
  } catch (error) {
    throw createCorruptFileError(url, error);
  }
}

async function inflate(bytes, format) {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream(format));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function isGzip(bytes) {
  return GZIP_MAGIC.every((byte, index) => bytes[index] === byte);
}

function createCorruptFileError(url, cause) {
  return new Error(`${url} is corrupt: copy it again`, { cause });
}
