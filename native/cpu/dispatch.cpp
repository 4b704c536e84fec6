#include "cpu/dispatch.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

#if defined(ORTKV_X86_VARIANTS) && !defined(ORTKV_EMULATED)
#include <cpuid.h>
#endif

namespace ortkv::cpu {

extern const Kernels generic_kernels, avx2_kernels, avx512_kernels;

namespace {

InstructionSet widest_here() {
#if defined(ORTKV_EMULATED)
  return InstructionSet::kVnni;
#elif defined(ORTKV_X86_VARIANTS)
  unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;  // The system must save the registers too.
  const auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !all(c, basics)) return InstructionSet::kGeneric;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !all(b, bit_AVX2) || !all(saved, 0x06)) {
    return InstructionSet::kGeneric;
  }
  if (!all(b, bit_AVX512F | bit_AVX512DQ) || !all(saved, 0xe6)) return InstructionSet::kAvx2;
  const bool vnni = all(b, bit_AVX512BW | bit_AVX512VL) && all(c, bit_AVX512VNNI);
  return vnni ? InstructionSet::kVnni : InstructionSet::kAvx512;
#else
  return InstructionSet::kGeneric;
#endif
}

}  // namespace

InstructionSet instruction_set() {
  static const InstructionSet widest = widest_here();
  const char* variable = std::getenv("ORTKV_ISA");
  if (!variable || !*variable) return widest;
  const std::string limit = variable;
  const auto named = std::find(std::begin(kSetNames), std::end(kSetNames), limit);
  if (named == std::end(kSetNames)) {
    throw std::invalid_argument("ORTKV_ISA is " + limit + ", expected vnni, avx512, avx2 or generic");
  }
  return std::min(widest, static_cast<InstructionSet>(named - kSetNames));
}

const Kernels& choose_kernels() { return ORTKV_FLOAT_TABLE(kernels); }

}  // namespace ortkv::cpu
