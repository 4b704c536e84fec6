// Checking feeds against the manifest. ONNX Runtime would broadcast some mismatches silently.

import { BundleError } from "./errors.js";
import { product } from "./tensors.js";

export const factors = (length) => [length ?? []].flat();

/** A length's value: NaN if it has an unbound symbol. */
export function evaluate(length, symbols) {
  return product(factors(length).map((f) => (typeof f === "string" ? symbols.get(f) : f)));
}

/** `known`, with the symbols that `tensors` add. `shapes` maps their names to the manifest's. */
export function bind(shapes, tensors, known) {
  const symbols = new Map(known);
  const refuse = (name) => {
    const wanted = shapes.get(name).map((length) => {
      const value = length === null ? NaN : evaluate(length, symbols);
      return Number.isNaN(value) ? factors(length).join("*") || "?" : value;
    });
    throw new BundleError(
      `'${name}' has shape [${tensors[name].dims}], but must have [${wanted}] ` +
        "to fit the graph, the other inputs and the cache.",
    );
  };
  const checks = [];
  for (const [name, shape] of shapes) {
    if (!tensors[name] || shape === null || shape[0] === "...") continue;
    if (shape.length !== tensors[name].dims.length) refuse(name);
    shape.forEach((length, axis) => length === null || checks.push({ name, length, axis }));
  }
  // Products go last, when their factors are known.
  checks.sort((a, b) => Array.isArray(a.length) - Array.isArray(b.length));
  for (const { name, length, axis } of checks) {
    const actual = tensors[name].dims[axis];
    const unknown = factors(length).filter((f) => typeof f === "string" && !symbols.has(f));
    const rest = evaluate(factors(length).filter((f) => !unknown.includes(f)), symbols);
    if (unknown.length && rest ? actual % rest : actual !== rest) refuse(name);
    if (unknown.length === 1 && rest) symbols.set(unknown[0], actual / rest);
  }
  return symbols;
}

/** Check the names and types of `feeds` against these entries of the manifest's `inputs`. */
export function checkFeeds(entries, feeds, { mayLackRows = false } = {}) {
  const expected = `Expected: ${entries.map(({ name }) => `'${name}'`).join(", ") || "none"}.`;
  for (const [name, tensor] of Object.entries(feeds)) {
    const entry = entries.find((entry) => entry.name === name);
    if (!entry) throw new BundleError(`'${name}' is not an input of this call. ${expected}`);
    const type = entry.dtype === "object" ? "string" : entry.dtype;
    if (tensor?.type !== type) throw new BundleError(`'${name}' must be a tensor of ${type}.`);
    const needed = mayLackRows ? tensor.dims.toSpliced(entry.axis, 1) : tensor.dims;
    if (needed.includes(0)) throw new BundleError(`'${name}' is empty. Give it a row.`);
  }
  const missing = entries.find((entry) => !entry.optional && !Object.hasOwn(feeds, entry.name));
  if (missing) throw new BundleError(`Missing input '${missing.name}'. ${expected}`);
}

/** The number of rows in each group. Growing inputs form the group "grow". */
export function countRows(entries, feeds) {
  const rows = new Map();
  for (const { name, role, group, axis } of entries) {
    const key = role === "grow" ? role : group;
    if (key === null || !feeds[name]) continue;
    const count = feeds[name].dims.at(axis);
    if ((rows.get(key) ?? count) !== count) {
      throw new BundleError(
        `'${name}' has ${count} rows, but shares them with an input that has ${rows.get(key)}.`,
      );
    }
    rows.set(key, count);
  }
  return rows;
}
