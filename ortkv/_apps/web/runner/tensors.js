// Cutting and joining tensors. Each is a plain {type, data, dims}, as an ort.Tensor is.

import { BundleError } from "./errors.js";

export const ARRAYS = {
  float16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  bool: Uint8Array,
};

/** The narrow types of a cache, and how many entries end each row with its scale. */
export const SCALE_ENTRIES = { float16: 0, int8: 2 };

export const product = (lengths) => lengths.reduce((a, b) => a * b, 1);

export const scalar = (value) => ({ type: "int64", data: BigInt64Array.of(BigInt(value)), dims: [] });

export const zerosOf = (type, dims) => ({ type, data: new ARRAYS[type](product(dims)), dims });

/** Positions that count from `first` along the last axis. */
export function countFrom(first, dims) {
  const data = BigInt64Array.from({ length: product(dims) }, (_, i) => BigInt(first + (i % dims.at(-1))));
  return { type: "int64", data, dims };
}

export function zeros({ type, data }, dims) {
  return { type, data: new data.constructor(product(dims)), dims };
}

/** With each axis of length 1 repeated to its length in `dims`. */
export const repeat = (tensor, dims) =>
  dims.reduce((x, n, axis) => (x.dims[axis] === 1 ? concat(Array(n).fill(x), axis) : x), tensor);

export function slice(tensor, axis, start, stop) {
  const rows = Math.min(stop, tensor.dims.at(axis)) - start;
  const result = zeros(tensor, tensor.dims.with(axis, rows));
  copyRows(tensor, start, result, 0, rows, axis);
  return result;
}

export function concat(tensors, axis) {
  if (tensors.length === 1) return tensors[0];
  const total = tensors.reduce((sum, tensor) => sum + tensor.dims.at(axis), 0);
  const result = zeros(tensors[0], tensors[0].dims.with(axis, total));
  let row = 0;
  for (const tensor of tensors) {
    if (`${tensor.dims.with(axis, total)}` !== `${result.dims}`) {
      throw new BundleError(`Cannot join [${tensor.dims}] to [${tensors[0].dims}] on axis ${axis}.`);
    }
    copyRows(tensor, 0, result, row, tensor.dims.at(axis), axis);
    row += tensor.dims.at(axis);
  }
  return result;
}

function copyRows(source, from, target, to, rows, axis) {
  const outer = product(source.dims.slice(0, axis));
  const inner = product(source.dims.slice(axis).slice(1));
  for (let i = 0; i < outer; i++) {
    const read = (i * source.dims.at(axis) + from) * inner;
    const write = (i * target.dims.at(axis) + to) * inner;
    if (Array.isArray(source.data)) {
      for (let j = 0; j < rows * inner; j++) target.data[write + j] = source.data[read + j];
    } else {
      target.data.set(source.data.subarray(read, read + rows * inner), write);
    }
  }
}
