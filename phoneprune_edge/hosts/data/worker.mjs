// The counterpart of worker.py for the JavaScript runtimes. It runs the job in Chromium if the
// arguments include `browser`, and otherwise with transformers.js in this process.

import { readFileSync, writeFileSync } from "node:fs";
import { readArguments, requireFrom, runInPage } from "./driver.mjs";
import { loadTransformersInNode, runJob } from "./runtimes.mjs";

/** Playwright serializes this function into the page, so it cannot use this module's imports. */
async function runJobInPage({ runtime, job }) {
  const { PAGE_LOADERS, runJob } = await import("/runtimes.mjs");
  const fetchSamples = async (url) => new Float32Array(await (await fetch(url)).arrayBuffer());
  return runJob(job, await PAGE_LOADERS[runtime](job), fetchSamples);
}

async function runJobInNode(job, nodeModules) {
  const transformers = requireFrom(nodeModules, "@huggingface/transformers");
  // Copy the bytes, because a Buffer may be a view into a larger pool.
  const readSamples = (path) => new Float32Array(new Uint8Array(readFileSync(path)).buffer);
  return runJob(job, await loadTransformersInNode(job, transformers), readSamples);
}

const { runtime, job, browser, node_modules: nodeModules } = await readArguments();
try {
  const result = browser
    ? await runInPage(browser, (page) => page.evaluate(runJobInPage, { runtime, job }))
    : await runJobInNode(job, nodeModules);
  writeFileSync(job.result_path, JSON.stringify(result));
} catch (error) {
  console.error(String(error).split("\n")[0]);
  process.exitCode = 1;
}
