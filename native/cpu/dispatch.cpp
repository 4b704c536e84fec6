#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cpu/kernels.h"

#ifdef ORTKV_X86_VARIANTS
#include <cpuid.h>
#endif

namespace ortkv::cpu {

extern const Kernels generic_kernels, avx2_kernels, avx512_kernels;

#ifdef ORTKV_X86_VARIANTS
namespace {

// 1 for AVX2, FMA and F16C, 2 for AVX-512 F and DQ, else 0. The system must save the registers.
int x86_level() {
  unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
  const auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !all(c, basics)) return 0;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !all(b, bit_AVX2) || !all(saved, 0x06)) return 0;
  return all(b, bit_AVX512F | bit_AVX512DQ) && all(saved, 0xe6) ? 2 : 1;
}

}  // namespace
#endif

const Kernels& choose_kernels() {
  const char* variable = std::getenv("ORTKV_ISA");
  const std::string limit = variable && *variable ? variable : "avx512";
  if (limit != "avx512" && limit != "avx2" && limit != "generic") {
    throw std::invalid_argument("ORTKV_ISA is " + limit + ", expected avx512, avx2 or generic");
  }
#ifdef ORTKV_X86_VARIANTS
  static const int level = x86_level();
  if (level >= 2 && limit == "avx512") return avx512_kernels;
  if (level >= 1 && limit != "generic") return avx2_kernels;
#endif
  return generic_kernels;
}

}  // namespace ortkv::cpu
