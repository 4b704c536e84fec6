// The TwinKVRepair node, as both providers see it.
#pragma once

#include "ort/operator.h"
#include "twinkv/rules.h"

namespace ortkv::twinkv {

inline ort::Operator signature(const char* provider,
                               ort::Kernel (*make_kernel)(const ort::Attributes&)) {
  using ort::Element;
  const auto setting = [](const char* name, Element element) {
    return ort::Port{name, element, ort::Presence::kRequired, ort::Memory::kHost};
  };
  return {"TwinKVRepair",
          provider,
          {{"keys", Element::kAny},
           {"retained", Element::kInt64},
           setting("threshold", Element::kFloat),
           setting("window", Element::kInt64),
           setting("sink", Element::kInt64),
           setting("recent", Element::kInt64),
           setting("max_swaps", Element::kInt64),
           setting("keep_twins", Element::kBool),
           {"positions", Element::kInt64},
           {"valid", Element::kBool}},
          {Element::kInt64, Element::kInt64, Element::kFloat, Element::kInt64, Element::kInt64,
           Element::kInt64},
          make_kernel};
}

// Checks the node's inputs and allocates its outputs.
inline Args read_node(const ort::Call& call) {
  const ort::Tensor keys = call.input(0), retained = call.input(1);
  keys.require(keys.rank == 4, "[batch, heads, n, d]");
  if (keys.element != ort::Element::kFloat && keys.element != ort::Element::kHalf) {
    throw std::invalid_argument("keys must be float32 or float16");
  }
  Args args{};
  args.keys = keys.bytes;
  args.half_keys = keys.element == ort::Element::kHalf;
  args.batch = keys.shape[0];
  args.heads = keys.shape[1];
  args.n = keys.shape[2];
  args.d = keys.shape[3];
  args.budget = retained.shape[2];

  const auto lists = [&](const ort::Tensor& tensor, int64_t length, const char* expected) {
    tensor.require(
        tensor.broadcasts_to({args.batch, args.heads, length}) && tensor.shape[2] == length,
        expected);
    return ortkv_head_lists{tensor.bytes, tensor.broadcast_stride(0), tensor.broadcast_stride(1)};
  };
  const auto optional_lists = [&](const ort::Tensor& tensor) {
    if (tensor.size() == 0) return ortkv_head_lists{};
    return lists(tensor, args.n, "[batch or 1, heads or 1, n], or no elements");
  };
  args.retained = lists(retained, args.budget, "[batch or 1, heads or 1, K]");
  args.threshold = call.input(2).scalar<float>();
  args.window = call.input(3).scalar<int64_t>();
  args.sink = call.input(4).scalar<int64_t>();
  args.recent = call.input(5).scalar<int64_t>();
  args.max_swaps = call.input(6).scalar<int64_t>();
  args.keep_twins = call.input(7).scalar<uint8_t>() != 0;
  args.positions = optional_lists(call.input(8));
  args.valid = optional_lists(call.input(9));
  require_supported_sizes(args);

  const int64_t batch = args.batch, heads = args.heads, slots = swap_slots(args);
  args.repaired = call.output(0, {batch, heads, args.budget}).data<int64_t>();
  args.swaps = call.output(1, {batch, heads, slots, 2}).data<int64_t>();
  args.swap_best = call.output(2, {batch, heads, slots, 2}).data<float>();
  args.orphan_count = call.output(3, {batch, heads}).data<int64_t>();
  args.donor_count = call.output(4, {batch, heads}).data<int64_t>();
  args.status = call.output(5, {batch, heads}).data<int64_t>();
  return args;
}

}  // namespace ortkv::twinkv
