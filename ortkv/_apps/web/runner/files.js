// Reading a bundle's files and saved caches.

import { BundleError } from "./errors.js";
import { ARRAYS } from "./tensors.js";
import { UPDATES } from "./updates.js";

const FORMAT = 2;
const text = new TextDecoder();

/** A function from a file's name to its bytes, for the bundle at this URL. */
export const fetchFrom = (folder) => async (name) => {
  const url = `${String(folder).replace(/\/$/, "")}/${encodeURIComponent(name)}`;
  const lost = (cause) => {
    throw new BundleError(`Cannot fetch ${url}: the connection failed.`, { cause });
  };
  const response = await fetch(url).catch(lost);
  if (!response.ok) throw new BundleError(`Cannot fetch ${response.url}: ${response.status}.`);
  return new Uint8Array(await response.arrayBuffer().catch(lost));
};

export async function readManifest(read) {
  const manifest = JSON.parse(text.decode(await read("manifest.json")));
  if (manifest.format > FORMAT) {
    throw new BundleError(`The bundle has format ${manifest.format}. This runner reads ${FORMAT}.`);
  }
  if (Object.keys(manifest.shape_controls ?? {}).length) {
    throw new BundleError("This runner does not pass controls as shapes. Compile for another target.");
  }
  for (const entry of manifest.cache) {
    if (manifest.format === 1) entry.update = entry.grows ? "append" : "fixed";
    if (!Object.hasOwn(UPDATES, entry.update)) {
      throw new BundleError(`This runner does not know the update '${entry.update}' of '${entry.name}'.`);
    }
  }
  return manifest;
}

/** Browsers offer SHA-256 on HTTPS and localhost only. Elsewhere the size alone is checked. */
export async function readChecked(read, manifest, name) {
  const bytes = await read(name);
  const expected = manifest.files[name];
  const digest = await globalThis.crypto?.subtle?.digest("SHA-256", bytes);
  const hex = Array.from(new Uint8Array(digest), (b) => b.toString(16).padStart(2, "0")).join("");
  if (bytes.length !== expected.bytes || (digest && hex !== expected.sha256)) {
    throw new BundleError(`The bundle's ${name} is damaged, or is another bundle's. Copy it again.`);
  }
  return bytes;
}

/** The header of a file from Python's `Cache.save`, with its `graph`, `tensors` and `parts`. */
export function parseCache(bytes, manifest) {
  const damaged = new BundleError("This is not a whole cache file from `Cache.save`.");
  let index, saved, start;
  try {
    start = 8 + Number(new DataView(bytes.buffer, bytes.byteOffset).getBigUint64(0, true));
    index = JSON.parse(text.decode(bytes.subarray(8, start)));
    saved = JSON.parse(index.__metadata__.ortkv);
  } catch {
    throw damaged;
  }
  if (saved.format > FORMAT) {
    throw new BundleError(`The cache has format ${saved.format}. This runner reads ${FORMAT}.`);
  }
  if (saved.fingerprint !== manifest.fingerprint) {
    throw new BundleError("This cache belongs to another bundle. Prime again with this one.");
  }
  const tensor = ([name, { key, dtype }]) => {
    if (!ARRAYS[dtype]) throw new BundleError(`The cache's '${name}' is not a numeric tensor.`);
    const [from, to] = index[key].data_offsets;
    if (start + to > bytes.length) throw damaged;
    const aligned = new Uint8Array(bytes.subarray(start + from, start + to));
    return [name, { type: dtype, data: new ARRAYS[dtype](aligned.buffer), dims: index[key].shape }];
  };
  const decode = (entries) => Object.fromEntries(Object.entries(entries).map(tensor));
  const graph = saved.format === 1 ? saved.graph : graphFor(saved.encodings, manifest);
  return { ...saved, graph, tensors: decode(saved.tensors), parts: decode(saved.parts) };
}

/** The name of the graph that reads a cache with these encodings. */
function graphFor(encodings, manifest) {
  const narrowed = manifest.cache.find(({ name, dtype }) => encodings[name].dtype !== dtype);
  if (narrowed) return encodings[narrowed.name].dtype;
  return Object.values(encodings).some(({ tokens }) => tokens === "chosen") ? "compressed" : "query";
}

const [MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_NAME] = [7, 5, 8];

/** An ONNX model without these inputs' defaults: onnxruntime-web cannot feed an input with one. */
export function withoutDefaults(model, names) {
  if (!names.length) return model;
  const isDefault = ({ number, body }) =>
    number === GRAPH_INITIALIZER &&
    fields(body).some((f) => f.number === TENSOR_NAME && names.includes(text.decode(f.body)));
  return joinBytes(
    fields(model).flatMap(({ number, body, whole }) => {
      if (number !== MODEL_GRAPH) return [whole];
      const graph = joinBytes(fields(body).flatMap((f) => (isDefault(f) ? [] : [f.whole])));
      return [[whole[0], ...varint(graph.length)], graph];
    }),
  );
}

/** The fields of a protobuf message. */
function fields(bytes) {
  let at = 0;
  const read = () => {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      value += (bytes[at] & 127) * scale;
      if (!(bytes[at++] & 128)) return value;
    }
  };
  const found = [];
  while (at < bytes.length) {
    const start = at;
    const tag = read();
    const size = { 0: () => 0 * read(), 1: () => 8, 2: read, 5: () => 4 }[tag & 7]();
    at += size;
    found.push({ number: tag >> 3, body: bytes.subarray(at - size, at), whole: bytes.subarray(start, at) });
  }
  return found;
}

const varint = (n) => (n < 128 ? [n] : [(n % 128) + 128, ...varint(Math.floor(n / 128))]);

function joinBytes(pieces) {
  const joined = new Uint8Array(pieces.reduce((sum, piece) => sum + piece.length, 0));
  pieces.reduce((at, piece) => (joined.set(piece, at), at + piece.length), 0);
  return joined;
}
