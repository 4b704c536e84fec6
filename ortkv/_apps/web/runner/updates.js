// How a step changes a cache tensor: one entry for each `update` in the manifest.
// `tensors` is the call's own copy of the cache's table, and `positions` may name one of them.

import { evaluate, factors } from "./shapes.js";
import { SCALE_ENTRIES, concat, countFrom, repeat, slice, zeros } from "./tensors.js";

export const UPDATES = {
  fixed: { start() {}, commit() {} },

  append: {
    /** Before the first step, which settles the batch size. */
    start({ name, dtype, shape, grows }, tensors, { positions, symbols }) {
      const { type, dims: guess } = tensors[name];
      const dims = shape.map((n, axis) => (factors(n).length && evaluate(n, symbols)) || guess[axis]);
      if (type !== dtype && SCALE_ENTRIES[type]) dims[dims.length - 1] = guess.at(-1);
      tensors[name] = zeros(tensors[name], dims.with(grows.axis, 0));
      if (tensors[positions]) tensors[positions] = countFrom(0, tensors[name].dims.slice(0, 3));
    },

    /** After a step of `rows` rows, whose outputs are `values`, on a cache of `length` rows. */
    commit({ name, grows }, tensors, { positions, values, length, rows, graph }) {
      tensors[name] = concat([tensors[name], values[grows.rows]], grows.axis);
      if (grows.window && graph === "query") {
        const first = Math.max(tensors[name].dims[grows.axis] - grows.window, 0);
        tensors[name] = slice(tensors[name], grows.axis, first, Infinity);
      }
      if (!tensors[positions]) return;
      const added = countFrom(length, [...tensors[name].dims.slice(0, 2), rows]);
      tensors[positions] = concat([tensors[positions], added], 2);
    },
  },

  replace: {
    start({ name, shape }, tensors, { symbols }) {
      tensors[name] = repeat(tensors[name], (shape ?? []).map((n) => evaluate(n, symbols) || 1));
    },

    commit({ name, next }, tensors, { values }) {
      tensors[name] = values[next];
    },
  },
};

/** The rows that the tensors with a window hold, if there are any. */
export function rowsInWindows({ cache }, tensors) {
  const entry = cache.find(({ grows }) => grows?.window);
  return entry && tensors[entry.name].dims[entry.grows.axis];
}

/** A cache's tensors with zeros for the rows before a window, which only `query` does without. */
export function withAllRows(manifest, { graph, tensors, length }) {
  const all = { ...tensors };
  for (const { name, grows } of graph === "query" ? manifest.cache : []) {
    if (!grows?.window) continue;
    const { dims } = all[name];
    const dropped = zeros(all[name], dims.with(grows.axis, length - dims[grows.axis]));
    all[name] = concat([dropped, all[name]], grows.axis);
  }
  return all;
}
