// Load a packed artifact in Chromium, with each state of the Cache API.

import { writeFileSync } from "node:fs";
import { readArguments, runInPage } from "../../phoneprune_edge/hosts/data/driver.mjs";

/** Playwright serializes this function into the page, so it cannot use this module's imports. */
async function loadRepeatedly() {
  const ort = await import("/onnxruntime-web/ort.wasm.min.mjs");
  const { fetchArtifact } = await import("/artifact.js");
  ort.env.wasm.numThreads = 1;

  /** Return the SHA-256 of the weights that the graphs get, and whether any record was run. */
  async function load() {
    const result = { isExpanded: false };
    async function create(model, options) {
      if (!options.externalData) {
        result.isExpanded = true;
        return ort.InferenceSession.create(model, options);
      }
      const digest = await crypto.subtle.digest("SHA-256", options.externalData[0].data);
      result.sha256 = [...new Uint8Array(digest)];
    }
    await fetchArtifact({ InferenceSession: { create } }, "/artifact");
    return result;
  }

  const results = { first: await load(), cached: await load() };
  const cache = await caches.open("phoneprune-weights");
  const [key] = await cache.keys();
  await cache.put(key, new Response("truncated"));
  results.truncatedEntry = await load();
  await cache.put(`${key.url}0`, await cache.match(key));
  await cache.delete(key);
  results.staleEntry = await load();
  const entryCount = (await cache.keys()).length;
  await cache.delete(key);
  Cache.prototype.put = () => Promise.reject(new DOMException("", "QuotaExceededError"));
  results.quotaExceeded = await load();
  Object.defineProperty(globalThis, "caches", { value: undefined });
  results.insecureOrigin = await load();
  return { results, entryCount };
}

const args = await readArguments();
const result = await runInPage(args.browser, (page) => page.evaluate(loadRepeatedly));
writeFileSync(args.result_path, JSON.stringify(result));
