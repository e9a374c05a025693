// Expand the records of a packed artifact's weights.gz into weights.bin, and cache the result.

const CACHE_NAME = "phoneprune-weights";
const LENGTH_FIELD_BYTES = Uint32Array.BYTES_PER_ELEMENT;
const LOG_SEVERITY_FATAL = 4; // each error is thrown as well

/**
 * Run each record, and copy each of its outputs to the byte offset that is the output's name.
 *
 * @param {typeof import("onnxruntime-web")} ort
 * @param {Uint8Array} records The inflated weights.gz.
 * @param {number} sizeBytes The manifest's `expanded_bytes`.
 * @returns {Promise<Uint8Array>}
 * @throws {RangeError} If a record or an output is out of bounds.
 */
export async function expandRecords(ort, records, sizeBytes) {
  const weights = new Uint8Array(sizeBytes);
  const view = new DataView(records.buffer, records.byteOffset, records.length);
  const isLittleEndian = true;
  for (let end = 0; end < records.length; ) {
    const start = end + LENGTH_FIELD_BYTES;
    end = start + view.getUint32(end, isLittleEndian);
    if (end > records.length) throw new RangeError(`the record at byte ${start} is truncated`);
    const session = await ort.InferenceSession.create(records.subarray(start, end), {
      graphOptimizationLevel: "disabled", // a fusion may round differently
      logSeverityLevel: LOG_SEVERITY_FATAL,
    });
    const outputs = await session.run({}).finally(() => session.release());
    for (const [name, { data }] of Object.entries(outputs)) {
      if (!/^\d+$/.test(name)) throw new RangeError(`output ${name} is not a byte offset`);
      weights.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength), Number(name));
    }
  }
  return weights;
}

/**
 * Return the expansion of `file` from the Cache API, or else call `expand` and store its result.
 *
 * The cache holds one entry for each URL, keyed by the file's SHA-256. It is skipped if it is
 * unavailable, as in Node or on an insecure origin, or if the origin's quota is exceeded.
 *
 * @param {{url: string, bytes: Uint8Array}} file
 * @param {number} sizeBytes
 * @param {() => Promise<Uint8Array>} expand
 */
export async function getCachedExpansion(file, sizeBytes, expand) {
  let cache, key;
  try {
    cache = await caches.open(CACHE_NAME);
    const digest = await crypto.subtle.digest("SHA-256", file.bytes);
    key = `${file.url}?sha256=${new Uint32Array(digest).join("-")}`;
    const cached = await (await cache.match(key))?.arrayBuffer();
    if (cached?.byteLength === sizeBytes) return new Uint8Array(cached);
  } catch {
    // Treat it as a cache miss.
  }
  const weights = await expand();
  try {
    await cache.delete(key, { ignoreSearch: true });
    await cache.put(key, new Response(weights));
  } catch {
    // The next load expands again.
  }
  return weights;
}
