// Steps of any number of rows: cutting a long one, and finding the rows in an output.

import { BundleError } from "./errors.js";
import { evaluate } from "./shapes.js";
import { concat, slice, zerosOf } from "./tensors.js";

/** A tensor of shape [0, n] counts rows, and onnxruntime-web passes lengths as 32-bit integers. */
const MOST_ROWS = 2 ** 31 - 1;

export const growing = ({ inputs }) => inputs.filter(({ role }) => role === "grow");
export const rowsOf = ({ name, axis }, feeds) => feeds[name].dims.at(axis);

/** The outputs that a step gives rows of. */
export const withRows = ({ outputs }) =>
  outputs.filter(({ layout, parts }) => layout?.axis != null && parts.at(-1).graph === "query");

/** Inputs that nearly any graph accepts: 0 is a valid index, and 1 a divisor or a shown token. */
export function placeholders(entries, symbols, rows) {
  const feed = ({ name, role, dtype, query_shape, axis, index_limit }) => {
    const dims = query_shape.map((length) => evaluate(length, symbols) || 1);
    const tensor = zerosOf(dtype, role === "grow" ? dims.with(axis, rows) : dims);
    if (index_limit === null) tensor.data.fill(dtype.endsWith("int64") ? 1n : 1);
    return [name, tensor];
  };
  return Object.fromEntries(entries.map(feed));
}

/** The feeds of steps that are short enough for their working memory. None if there are no rows. */
export function* pieces(manifest, feeds) {
  const [entries, { period, most_periods }] = [growing(manifest), manifest.stream];
  const count = Math.max(...entries.map((e) => Math.ceil(rowsOf(e, feeds) / (period[e.name] * most_periods))));
  for (let index = 0; index < count; index++) {
    const cut = (entry) => {
      const [start, stop] = [index, index + 1].map((i) => Math.floor((rowsOf(entry, feeds) * i) / count));
      return [entry.name, slice(feeds[entry.name], entry.axis, start, stop)];
    };
    yield count === 1 ? feeds : { ...feeds, ...Object.fromEntries(entries.map(cut)) };
  }
}

export function checkCounters(manifest, tensors, feeds) {
  for (const entry of growing(manifest)) {
    const counts = ({ shape }) => shape?.[0] === 0 && shape[1] === entry.prime_shape.at(entry.axis);
    const counter = manifest.cache.find(counts);
    if (counter && tensors[counter.name].dims[1] + rowsOf(entry, feeds) > MOST_ROWS) {
      throw new BundleError(
        `onnxruntime-web cannot count more than ${MOST_ROWS} rows of '${entry.name}'. ` +
          "Flush this stream, and prime another.",
      );
    }
  }
}

/** An output of several steps as one. */
export const joinRows = (tensors, layout, symbols) =>
  inRuns(tensors, layout, symbols, (runs, axis) => concat(runs, axis));

/** The last row of each run, or none. */
export const lastRow = (tensor, layout, symbols) =>
  inRuns([tensor], layout, symbols, ([runs], axis) =>
    slice(runs, axis, Math.max(runs.dims[axis] - 1, 0), Infinity),
  );

/** Applies `change` to the tensors with an axis for their runs, before the axis of their rows. */
function inRuns(tensors, { axis, periods }, symbols, change) {
  const count = evaluate(periods, symbols) || 1;
  const unfolded = tensors.map(({ type, data, dims }) => ({
    type,
    data,
    dims: dims.toSpliced(axis, 1, count, dims[axis] / count),
  }));
  const { type, data, dims } = change(unfolded, axis + 1);
  return { type, data, dims: dims.toSpliced(axis, 2, count * dims[axis + 1]) };
}
