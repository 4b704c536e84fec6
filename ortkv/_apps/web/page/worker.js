// Runs the model, away from the page's thread. A new message abandons the race in progress.

import * as ort from "../onnxruntime/ort.wasm.min.mjs";
import { Session } from "../runner/ortkv.js";

const CHUNK = 1024;
const tensor = (points) =>
  new ort.Tensor("float32", Float32Array.from(points.flat()), [1, points.length, 3]);

const loading = Session.load(ort, "../bundle").then(async (session) => {
  for (const graph of ["prime", "query", "whole"]) await session.open(graph);
  return session;
});
loading.then(
  () => postMessage({ loaded: true }),
  (error) => postMessage({ loaded: false, error: String(error) }),
);
let latest;

async function* cached(session, anchors, nose, points) {
  const cache = await session.prime(anchors);
  yield { cacheBytes: cache.nbytes };
  const queries = { surface_queries: nose, volume_queries: tensor(points) };
  for await (const { outputs } of session.stream(cache, queries, { chunk: CHUNK })) {
    yield { velocity: outputs.velocity.data };
  }
}

async function* uncached(session, anchors, nose, points) {
  for (let start = 0; start < points.length; start += CHUNK) {
    const chunk = tensor(points.slice(start, start + CHUNK));
    const outputs = await session.whole({ ...anchors, surface_queries: nose, volume_queries: chunk });
    yield { velocity: outputs.velocity.data };
  }
}

/** The lanes take turns, the one with less time on its clock first, so neither slows the other. */
async function race({ id, anchors, nose, points }) {
  const session = await loading.catch(() => {}); // The page has been told why.
  if (!session) return;
  const feeds = Object.fromEntries(Object.entries(anchors).map(([name, p]) => [name, tensor(p)]));
  const lanes = Object.entries({ cached, uncached }).map(([name, run]) => ({
    name,
    clock: 0,
    steps: run(session, feeds, tensor([nose]), points),
  }));
  while (lanes.length && id === latest) {
    const [lane] = lanes.sort((a, b) => a.clock - b.clock);
    const started = performance.now();
    const { done, value } = await lane.steps.next();
    const took = performance.now() - started;
    lane.clock += took;
    if (done) lanes.shift();
    else postMessage({ id, lane: lane.name, took, ...value });
    await new Promise((resume) => setTimeout(resume)); // Lets a new message in.
  }
}

onmessage = ({ data }) => {
  latest = data.id;
  if (data.points) race(data).catch((error) => postMessage({ id: data.id, error: String(error) }));
};
