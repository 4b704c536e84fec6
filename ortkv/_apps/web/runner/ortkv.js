// Runs an ortkv bundle in onnxruntime-web. docs/bundle.md describes the format, and
// docs/deploy.md this API.

import { BundleError, GuardError } from "./errors.js";
import { fetchFrom, parseCache, readChecked, readManifest, withoutDefaults } from "./files.js";
import { bind, checkFeeds, countRows } from "./shapes.js";
import { checkCounters, growing, joinRows, lastRow, pieces, placeholders, rowsOf, withRows } from "./streams.js";
import { SCALE_ENTRIES, concat, countFrom, scalar, slice, zerosOf } from "./tensors.js";
import { UPDATES, rowsInWindows, withAllRows } from "./updates.js";

export { BundleError, GuardError };

const DEFAULT_CHUNK = 1024;
const WEIGHTS = "weights.bin";

const pick = (values, names) => Object.fromEntries(names.map((name) => [name, values[name]]));
const shapesOf = (entries, key) => new Map(entries.map((entry) => [entry.name, entry[key]]));

/** The anchors' share of the work. Only `Session.step` and `Session.flush` change one. */
class Cache {
  constructor({ fingerprint, graph, tensors, parts, symbols, length, ended = false }) {
    Object.assign(this, { fingerprint, graph, tensors, parts, symbols, length, ended });
  }

  get nbytes() {
    return Object.values(this.tensors).reduce((sum, { data }) => sum + (data.byteLength ?? 0), 0);
  }

  /** An independent cache. A step replaces tensors and never writes to one, so none is copied. */
  fork() {
    return new Cache(this);
  }
}

export class Session {
  #ort;
  #read;
  #options;
  #weights;
  #graphs = new Map();
  #running = Promise.resolve();

  /**
   * @param ort the onnxruntime-web module
   * @param source the URL of a bundle's folder, or an async function from a file's name to its bytes
   * @param options for `ort.InferenceSession.create`
   */
  static async load(ort, source, options = {}) {
    const session = new Session();
    session.#ort = ort;
    session.#read = typeof source === "function" ? source : fetchFrom(source);
    session.#options = options;
    session.manifest = await readManifest(session.#read);
    return session;
  }

  async prime(feeds = {}) {
    const { inputs, cache, outputs, fingerprint } = this.manifest;
    const entries = inputs.filter(({ role }) => role === "anchor" || role === "split");
    checkFeeds(entries, feeds);
    const given = bind(shapesOf(entries, "prime_shape"), feeds, []);
    const values = await this.#run("prime", feeds);
    const parts = outputs.flatMap((output) => output.parts).filter((p) => p.graph === "prime");
    const fixed = cache.filter((entry) => entry.update === "fixed");
    return new Cache({
      fingerprint,
      graph: "query",
      tensors: pick(values, cache.map((entry) => entry.name)),
      parts: pick(values, parts.map((part) => part.name)),
      symbols: bind(shapesOf(fixed, "shape"), values, given),
      length: 0,
    });
  }

  /** A cache that Python saved, which may be compressed. */
  loadCache(bytes) {
    const saved = parseCache(new Uint8Array(bytes), this.manifest);
    return new Cache({ ...saved, symbols: new Map(Object.entries(saved.symbols)) });
  }

  /**
   * A smaller, lossy copy of a cache, by the setting that the bundle stores. `sample` holds
   * queries like those to come. A growing cache needs it, and its rows do not join the cache.
   */
  async compress(cache, sample) {
    const { compression, attention } = this.manifest;
    this.#checkOwner(cache);
    if (!compression) {
      throw new BundleError("This bundle stores no compression. Run `ortkv tune --store` first.");
    }
    if (cache.graph in SCALE_ENTRIES) {
      throw new BundleError(`A cache of ${cache.graph} cannot shrink again.`);
    }
    const tensors = withAllRows(this.manifest, cache);
    for (const { keys, positions, log_counts } of attention) {
      const dims = tensors[keys].dims.slice(0, 3);
      if (positions) tensors[positions] ??= countFrom(0, dims);
      if (log_counts) tensors[log_counts] ??= zerosOf("float32", dims);
    }
    const { inputNames } = await this.open("compress");
    let known = tensors;
    if (inputNames.some((name) => !tensors[name])) {
      if (!sample) throw new BundleError("This setting looks at queries. Pass some as `sample`.");
      const { values } = await this.#call({ ...cache, tensors, graph: "compressed" }, sample);
      known = { ...values, ...tensors };
    }
    const values = await this.#run("compress", pick(known, inputNames));
    const status = Number(values[compression.status].data[0]);
    if (status) throw new BundleError(`Cannot compress this cache: status ${status}.`);
    for (const [name, output] of Object.entries(compression.outputs)) tensors[name] = values[output];
    // An encoder-decoder's growing tensors are not evicted from, but share the graph's type.
    const type = compression.graph;
    for (const name of type in SCALE_ENTRIES ? attention.flatMap((a) => [a.keys, a.values]) : []) {
      if (tensors[name].type === type) continue;
      if (cache.length) throw new BundleError(`Compress to ${type} before the first step.`);
      const { dims } = tensors[name];
      tensors[name] = zerosOf(type, dims.with(-1, dims.at(-1) + SCALE_ENTRIES[type]));
    }
    return new Cache({ ...cache, tensors, graph: compression.graph });
  }

  /** Every output of the original graph. Along a split or growing axis, the new rows. */
  async query(cache, feeds, { chunk } = {}) {
    if (chunk === undefined && this.manifest.stream) return this.step(this.#copy(cache), feeds);
    if (chunk === undefined && !this.manifest.chunking.exact) {
      return this.#outputs(cache, [(await this.#call(cache, feeds)).values]);
    }
    const chunks = [];
    for await (const { values } of this.#chunks(cache, feeds, chunk)) chunks.push(values);
    return this.#outputs(cache, chunks);
  }

  /** Yields {start, outputs} for each chunk: the outputs' rows for the queries from `start` on. */
  async *stream(cache, feeds, { chunk } = {}) {
    for await (const { start, values } of this.#chunks(cache, feeds, chunk)) {
      const outputs = {};
      for (const { name, parts, axis } of this.manifest.outputs) {
        const rows = parts.filter((part) => part.group !== null && values[part.name]);
        if (rows.length) outputs[name] = this.#wrap(concat(rows.map((p) => values[p.name]), axis));
      }
      yield { start, outputs };
    }
  }

  /**
   * Outputs for these new rows, or for the `last` of them, which then join the cache.
   * A stream gives the rows that have become final, which may be none.
   */
  step(cache, feeds, { last = false } = {}) {
    return this.#changing(cache, async (copy) => {
      if (copy.ended) {
        throw new BundleError("This stream was flushed, so it has ended. Prime another, or flush a fork.");
      }
      const stepping = this.manifest.stream ? this.#stepStream(copy, feeds, last) : this.#advance(copy, feeds, last);
      return this.#outputs(copy, [await stepping]);
    });
  }

  /**
   * The rows that waited for the end, of each output that has rows. Where a model looks ahead or
   * pads its end, the cache then takes no more steps.
   */
  flush(cache) {
    return this.#changing(cache, async (copy) => {
      const ends = this.manifest.stream?.ends && copy.length > 0 && !copy.ended;
      const values = await (ends ? this.#end(copy) : this.#noRows(copy, copy.symbols));
      if (ends) copy.ended = true;
      const rest = ({ name, parts }) => [name, this.#wrap(values[parts.at(-1).name])];
      return Object.fromEntries(withRows(this.manifest).map(rest));
    });
  }

  /** The uncached graph's outputs, for all of the original's inputs. */
  async whole(feeds) {
    checkFeeds(this.manifest.inputs, feeds);
    return this.#run("whole", feeds);
  }

  /** Load one of the manifest's `graphs` now, and not at its first use. */
  open(graph) {
    if (!this.#graphs.has(graph)) {
      const opening = this.#create(graph);
      this.#graphs.set(graph, opening);
      opening.catch(() => this.#graphs.delete(graph));
    }
    return this.#graphs.get(graph);
  }

  async release() {
    await this.#running;
    for (const graph of this.#graphs.values()) await (await graph).release();
    this.#graphs.clear();
  }

  /** The input's name for each control. */
  get #controls() {
    const { controls, kept } = this.manifest;
    return kept ? { ...controls, kept } : controls;
  }

  async #create(graph) {
    const { graphs, files } = this.manifest;
    if (!graphs[graph]) {
      throw new BundleError(`This bundle has no '${graph}' graph. Store a setting that uses it.`);
    }
    const read = (name) => readChecked(this.#read, this.manifest, name);
    this.#weights ??= files[WEIGHTS] ? [{ path: WEIGHTS, data: await read(WEIGHTS) }] : [];
    const fed = graph === "prime" || graph === "whole" ? [] : Object.values(this.#controls);
    const model = withoutDefaults(await read(graphs[graph]), fed);
    const options = { ...this.#options, externalData: this.#weights };
    return this.#ort.InferenceSession.create(model, options);
  }

  async #run(graph, feeds, controls = {}) {
    const session = await this.open(graph);
    const tensors = {};
    for (const [name, tensor] of Object.entries(feeds)) {
      if (!session.inputNames.includes(name)) {
        throw new BundleError(`onnxruntime-web cannot replace the default of '${name}'.`);
      }
      tensors[name] = this.#wrap(tensor);
    }
    for (const [control, name] of Object.entries(this.#controls)) {
      const taken = control in controls && session.inputNames.includes(name);
      if (taken) tensors[name] = this.#wrap(scalar(controls[control]));
    }
    // onnxruntime-web takes one run at a time.
    const result = this.#running.then(() => session.run(tensors));
    this.#running = result.catch(() => {});
    return result;
  }

  #wrap({ type, data, dims }) {
    return new this.#ort.Tensor(type, data, dims);
  }

  #checkOwner(cache) {
    if (cache?.fingerprint !== this.manifest.fingerprint) {
      throw new BundleError("The first argument must be a cache that this bundle primed.");
    }
  }

  #copy(cache) {
    this.#checkOwner(cache);
    return new Cache(cache);
  }

  /** `work` changes a copy, which the cache becomes only if all of it succeeds. */
  async #changing(cache, work) {
    if (!growing(this.manifest).length) {
      throw new BundleError("This bundle's cache does not grow. Use query().");
    }
    const copy = this.#copy(cache);
    const { tensors, ended } = cache;
    const outputs = await work(copy);
    if (cache.tensors !== tensors || cache.ended !== ended) {
      throw new BundleError("Two steps overlapped on one cache. Await each, or fork the cache.");
    }
    Object.assign(cache, copy);
    return outputs;
  }

  /** One run of the query graph, whose rows join the cache. */
  async #advance(cache, feeds, last = false) {
    const { length } = cache;
    const { values, tensors, symbols, rows } = await this.#call(cache, feeds, { last });
    this.#update("commit", tensors, { values, length, rows, graph: cache.graph });
    // The first step settles the batch size. The number of new rows may change with each.
    const { inputs, cache: entries } = this.manifest;
    const lasting = [...inputs.map((e) => e.prime_shape), ...entries.map((e) => e.shape)].flat(2);
    const kept = [...symbols].filter(([name]) => lasting.includes(name) || cache.symbols.has(name));
    Object.assign(cache, { tensors, symbols: new Map(kept), length: length + rows });
    return values;
  }

  async #stepStream(cache, feeds, last) {
    const { symbols } = this.#check(cache, feeds);
    checkCounters(this.manifest, cache.tensors, feeds);
    const parts = this.manifest.outputs.flatMap((output) => output.parts.map((part) => part.name));
    const steps = [];
    for (const piece of pieces(this.manifest, feeds)) steps.push(pick(await this.#advance(cache, piece), parts));
    if (!steps.length) return this.#noRows(cache, symbols);
    const joined = { ...steps.at(-1) };
    for (const { parts, layout } of withRows(this.manifest)) {
      const { name } = parts.at(-1);
      const rows = joinRows(steps.map((values) => values[name]), layout, symbols);
      joined[name] = last ? lastRow(rows, layout, symbols) : rows;
    }
    return joined;
  }

  /** The call that ends a stream. The state after it is of no use. */
  async #end(cache) {
    const entries = growing(this.manifest);
    const [{ name }] = entries;
    const shortest = this.manifest.stream.shortest?.[name];
    if (cache.length < shortest) {
      throw new BundleError(
        `The stream has had ${cache.length} rows of '${name}', but the model needs at least ` +
          `${shortest}. Give it more, and flush again.`,
      );
    }
    try {
      return (await this.#call(cache, placeholders(entries, cache.symbols, 0), { end: true })).values;
    } catch (cause) {
      const message = `The original model may not take ${cache.length} rows of '${name}' in all.`;
      const Kind = cause instanceof GuardError ? GuardError : BundleError;
      throw new Kind(`${message} ${cause.message ?? cause}`, { cause });
    }
  }

  /** A step's values with no rows. Only a run shows their other lengths, so one row is invented. */
  async #noRows(cache, symbols) {
    const empty = { ...cache, length: 0 };
    const entries = this.manifest.inputs.filter(({ role, optional }) => role !== "anchor" && !optional);
    const feeds = placeholders(entries, this.#known({ ...empty, symbols }), 1);
    const values = { ...(await this.#call(empty, feeds, { guarded: false })).values };
    for (const { parts, layout } of withRows(this.manifest)) {
      const { name } = parts.at(-1);
      values[name] = slice(values[name], layout.axis, 0, 0);
    }
    return values;
  }

  /** The symbols to which a cache gives values. */
  #known({ symbols, length }) {
    const soFar = growing(this.manifest).map(({ prime_shape, axis }) => [prime_shape.at(axis), length]);
    return new Map([...symbols, ...soFar]);
  }

  #check(cache, feeds) {
    this.#checkOwner(cache);
    const { inputs, stream } = this.manifest;
    const entries = inputs.filter(({ role }) => role !== "anchor");
    checkFeeds(entries, feeds, { mayLackRows: Boolean(stream) });
    const symbols = bind(shapesOf(entries, "query_shape"), feeds, this.#known(cache));
    // A stream's inputs may differ in rate, and its length is that of the first.
    const groups = stream ? new Map([["grow", rowsOf(entries[0], feeds)]]) : countRows(entries, feeds);
    return { entries, symbols, groups };
  }

  /** Apply `start` or `commit` of each cache tensor's update. */
  #update(phase, tensors, call) {
    for (const entry of this.manifest.cache) {
      const { positions } = this.manifest.attention.find(({ keys }) => keys === entry.name) ?? {};
      UPDATES[entry.update][phase](entry, tensors, { ...call, positions });
    }
  }

  /** One run of the query graph, with its guards checked. */
  async #call(cache, feeds, { last = false, end = false, guarded = true } = {}) {
    const { symbols, groups } = this.#check(cache, feeds);
    const tensors = { ...cache.tensors };
    if (!cache.length) this.#update("start", tensors, { symbols });
    const rows = groups.get("grow");
    for (const { name, columns } of this.manifest.inputs) {
      // A narrower mask might broadcast silently.
      if (rows && columns != null && feeds[name] && feeds[name].dims.at(columns) !== cache.length + rows) {
        throw new BundleError(`Input '${name}' must have ${cache.length + rows} columns on axis ${columns}.`);
      }
    }
    const kept = rowsInWindows(this.manifest, tensors);
    const controls = rows === undefined ? {} : { length: cache.length, held: -1, tail: last ? 1 : rows, end, kept };
    const values = await this.#run(cache.graph, { ...tensors, ...feeds }, controls);
    const broken = guarded && this.manifest.guards.find(({ name }) => !values[name].data.every(Boolean));
    if (broken) {
      throw new GuardError(
        `These inputs break a guard at node '${broken.node}'. The cache assumes: ` +
          `${broken.assumes}. The cache is unchanged. whole() would answer uncached.`,
      );
    }
    return { values, tensors, symbols, rows };
  }

  /** Each chunk's parts, without those of a group that has run out of rows. */
  async *#chunks(cache, feeds, chunk = DEFAULT_CHUNK) {
    const { chunking, outputs } = this.manifest;
    if (!Number.isInteger(chunk) || chunk < 1) {
      throw new BundleError(`chunk must be a number of rows from 1 up, not ${chunk}.`);
    }
    if (!chunking.exact) {
      throw new BundleError(`Running in chunks could change the result: ${chunking.reason}.`);
    }
    const { entries, groups } = this.#check(cache, feeds);
    const parts = outputs.flatMap((output) => output.parts).filter((p) => p.graph === "query");
    for (let start = 0; start < Math.max(1, ...groups.values()); start += chunk) {
      const cut = { ...feeds };
      for (const { name, group, axis } of entries) {
        if (group === null || !feeds[name]) continue;
        const [from, to] = start < groups.get(group) ? [start, start + chunk] : [0, 1];
        cut[name] = slice(feeds[name], axis, from, to);
      }
      const { values } = await this.#call(cache, cut);
      const real = parts.filter(({ group }) => start < (groups.get(group) ?? 1));
      yield { start, values: pick(values, real.map((part) => part.name)) };
    }
  }

  #outputs(cache, chunks) {
    const value = ({ graph, name, axis }) =>
      graph === "prime"
        ? structuredClone(pick(cache.parts[name], ["type", "data", "dims"]))
        : concat(chunks.map((values) => values[name]).filter(Boolean), axis);
    return Object.fromEntries(
      this.manifest.outputs.map(({ name, parts, axis }) => {
        const fresh = parts.filter((part) => !part.anchor_rows);
        return [name, this.#wrap(concat((fresh.length ? fresh : parts).map(value), axis))];
      }),
    );
  }
}
