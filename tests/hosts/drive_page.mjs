// Drive the page through each of its audio inputs, and record its text after each step.

import { readFileSync, writeFileSync } from "node:fs";
import { readArguments, runInPage } from "../../phoneprune_edge/hosts/data/driver.mjs";

const TIMEOUT_MS = 90_000;
const RECORDING_MS = 3000;

const args = await readArguments();
const fakeMicrophoneFlags = [
  "--use-fake-ui-for-media-stream",
  "--use-fake-device-for-media-stream",
  `--use-file-for-fake-audio-capture=${args.audio_path}%noloop`,
];

function waitForState(page, state) {
  return page.waitForSelector(`#status[data-state=${state}]`, { timeout: TIMEOUT_MS });
}

async function readTextInState(page, state) {
  await waitForState(page, state);
  return page.innerText("body");
}

/** Drop a file on the page. Its name holds markup, which the page must show as text. */
function dropFile(page, bytes) {
  return page.evaluate((bytes) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "<b>notes.txt"));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
  }, bytes);
}

async function drivePage(page) {
  const pageTexts = {};
  await waitForState(page, "ready");

  await page.setInputFiles("#file", args.audio_path);
  pageTexts.fileInput = await readTextInState(page, "done");
  await page.screenshot({ path: args.screenshot_path });

  await dropFile(page, [1, 2, 3]);
  pageTexts.invalidDrop = await readTextInState(page, "error");

  await dropFile(page, [...readFileSync(args.audio_path)]);
  pageTexts.drop = await readTextInState(page, "done");

  await page.click("#record");
  await waitForState(page, "recording");
  await page.waitForTimeout(RECORDING_MS);
  await page.click("#record");
  pageTexts.microphone = await readTextInState(page, "done");
  return pageTexts;
}

const pageTexts = await runInPage(args.browser, drivePage, fakeMicrophoneFlags);
writeFileSync(args.result_path, JSON.stringify(pageTexts));
