#pragma once

#include "ort/operator.h"

namespace ortkv::cpu {

constexpr const char* kProvider = "CPUExecutionProvider";

ort::Operator twinkv_repair();
ort::Operator cached_attention();
ort::Operator causal_attention();
ort::Operator capped_attention();
ort::Operator integer_attention();
ort::Operator byte_rows();
ort::Operator rotary();
ort::Operator norm();
ort::Operator norm_and_sum();
ort::Operator linear();
ort::Operator integer_linear();
ort::Operator convolve();
ort::Operator spatial_index();
ort::Operator nearest();
ort::Operator first_within();

}  // namespace ortkv::cpu
