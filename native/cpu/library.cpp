#include "cpu/dispatch.h"
#include "cpu/operators.h"
#include "errors.h"
#include "ortkv.h"

using namespace ortkv;

extern "C" ORTKV_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                     const ort::ApiBase* base) {
  return ort::register_operators(options, base, [] {
    return std::vector{
        cpu::twinkv_repair(),
        cpu::cached_attention(),
        cpu::causal_attention(),
        cpu::capped_attention(),
        cpu::integer_attention(),
        cpu::byte_rows(),
        cpu::rotary(),
        cpu::norm(),
        cpu::norm_and_sum(),
        cpu::linear(),
        cpu::integer_linear(),
        cpu::convolve(),
        cpu::spatial_index(),
        cpu::nearest(),
        cpu::first_within(),
    };
  });
}

const char* ortkv_instruction_set() {
  const char* name = nullptr;
  const char* failure = message_if_fails([&] { name = cpu::kSetNames[int(cpu::instruction_set())]; });
  return failure ? failure : name;
}

double ortkv_fma_burst(int64_t rounds) {
  double flops = 0;
  message_if_fails([&] { flops = cpu::choose_kernels().fma_burst(rounds); });
  return flops;
}
