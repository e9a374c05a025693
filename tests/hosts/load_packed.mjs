// Load a packed artifact from loopback servers that send .gz files in different ways.

import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { readArguments, requireFrom } from "../../phoneprune_edge/hosts/data/driver.mjs";
import { fetchArtifact } from "../../runtime/web/artifact.js";

const TRUNCATED_BYTES = 500;

const args = await readArguments();
const ort = requireFrom(args.node_modules, "onnxruntime-web");
ort.env.wasm.numThreads = 1;

const server = createServer((request, response) => {
  const [, transfer, state, name] = request.url.split("/");
  let body = readFileSync(`${args.artifact}/${name}`);
  if (name.endsWith(".gz")) {
    if (state === "truncated") body = body.subarray(0, -TRUNCATED_BYTES);
    if (transfer !== "plain") response.setHeader("Content-Encoding", "gzip");
  }
  if (transfer !== "encoded-chunked") response.setHeader("Content-Length", body.length);
  response.write(body);
  response.end();
});
await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));

/** Return the sum of each encoder output for a sine tone, as a checksum of the weights. */
async function encodeTone({ encoder }) {
  const samples = Float32Array.from({ length: 16000 }, (_, index) => Math.sin(index / 5) / 2);
  const outputs = await encoder.run({
    samples: new ort.Tensor(samples),
    full_window: new ort.Tensor("bool", [false], []),
  });
  return Object.values(outputs).map((tensor) => tensor.data.reduce((sum, value) => sum + value));
}

const results = { complete: [], truncated: [] };
for (const state of Object.keys(results)) {
  for (const transfer of ["plain", "encoded", "encoded-chunked"]) {
    const url = `http://127.0.0.1:${server.address().port}/${transfer}/${state}`;
    results[state].push(await fetchArtifact(ort, url).then(encodeTone, (error) => error.message));
  }
}
writeFileSync(args.result_path, JSON.stringify(results));
process.exit();
