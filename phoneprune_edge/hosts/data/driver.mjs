// Helpers for the Node scripts that `run_node_script` in runner.py starts.

import { createRequire } from "node:module";
import { json } from "node:stream/consumers";

/** Return the keyword arguments of `run_node_script`, which arrive on standard input. */
export function readArguments() {
  return json(process.stdin);
}

/** Load the package `name` from the directory `nodeModules`. */
export function requireFrom(nodeModules, name) {
  return createRequire(`${nodeModules}/`)(name);
}

/**
 * Open a page in headless Chromium, and return the result of `callback(page)`.
 *
 * @param {{url: string, executable: string, node_modules: string}} config A `BrowserConfig`.
 * @param {(page: import("playwright-core").Page) => Promise<*>} callback
 * @param {string[]} [extraFlags] Command-line flags of Chromium.
 */
export async function runInPage(config, callback, extraFlags = []) {
  const { chromium } = requireFrom(config.node_modules, "playwright-core");
  const browser = await chromium.launch({
    executablePath: config.executable,
    args: ["--disable-gpu", "--disable-quic", ...extraFlags],
  });
  try {
    const page = await browser.newPage();
    await page.goto(config.url);
    return await callback(page);
  } finally {
    await browser.close();
  }
}
