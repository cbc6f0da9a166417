// Run the benchmark job in promptfoo, and print the accuracy. The argument is its package directory.
// This uses its library, which unlike its CLI prints no table and writes no results database.

const job = JSON.parse(require("node:fs").readFileSync("job.json"));
Object.assign(process.env, {
  PROMPTFOO_CONFIG_DIR: process.cwd(), // holds its cache
  PROMPTFOO_FETCH_CONNECTIONS: job.in_flight, // the default pool has 4 connections
  PROMPTFOO_DISABLE_ADAPTIVE_SCHEDULER: "1", // no rate limiter
  PROMPTFOO_DISABLE_TEMPLATING: "1", // the prompts are already rendered
  PROMPTFOO_DISABLE_TELEMETRY: "1",
  PROMPTFOO_DISABLE_UPDATE: "1",
  LOG_LEVEL: "error",
});
// It sends one telemetry event even when telemetry is disabled, so allow only the mock API's URL.
const originalFetch = fetch;
globalThis.fetch = (url, options) =>
  String(url).startsWith(job.url)
    ? originalFetch(url, options)
    : Promise.reject(new Error("offline"));

const apiKey = process.env.MYHOST_API_KEY;
const config = { apiBaseUrl: job.url, apiKey, max_tokens: 16, temperature: 0 };
const suite = {
  prompts: [({ vars }) => vars.prompt],
  providers: [{ id: "openai:chat:some-model", config }],
  tests: job.rows.map(({ prompt, gold }) => ({
    vars: { prompt },
    assert: [{ type: "equals", value: gold }],
  })),
};
const packageDirectory = process.argv[2];
require("node:module").enableCompileCache(`${packageDirectory}/.compiled`); // like Python's .pyc
const { evaluate, cache } = require(`${packageDirectory}/dist/src/index.cjs`);
evaluate(suite, { maxConcurrency: job.in_flight, showProgressBar: false }).then(async (result) => {
  const { successes, cacheHits } = result.getStats();
  // Replies that arrive while its cache file is being written are saved only by a later write.
  if (cacheHits !== job.rows.length) await cache.getCache().set("last", "write");
  console.log(String(successes / job.rows.length));
});
