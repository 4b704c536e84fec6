// Which instruction set's kernels to run.
#pragma once

#include "cpu/kernels.h"

namespace ortkv::cpu {

enum class InstructionSet { kGeneric, kAvx2, kAvx512, kVnni };
constexpr const char* kSetNames[] = {"generic", "avx2", "avx512", "vnni"};

// The widest set that this processor runs, and no wider than the variable ORTKV_ISA names.
InstructionSet instruction_set();

const Kernels& choose_kernels();

}  // namespace ortkv::cpu

// The table of float32 kernels, among generic_NAME, avx2_NAME and avx512_NAME.
#if defined(ORTKV_X86_VARIANTS) && !defined(ORTKV_EMULATED)
#define ORTKV_FLOAT_TABLE(name)                                  \
  (instruction_set() >= InstructionSet::kAvx512 ? avx512_##name \
   : instruction_set() == InstructionSet::kAvx2 ? avx2_##name   \
                                                : generic_##name)
#else
#define ORTKV_FLOAT_TABLE(name) (instruction_set(), generic_##name)
#endif

// The table of integer kernels, among generic_NAME, avx2_NAME and vnni_NAME. Without VNNI, wider
// vectors multiply integers no faster than AVX2's.
#ifdef ORTKV_X86_VARIANTS
#define ORTKV_INTEGER_TABLE(name)                              \
  (instruction_set() == InstructionSet::kVnni   ? vnni_##name \
   : instruction_set() >= InstructionSet::kAvx2 ? avx2_##name \
                                                : generic_##name)
#else
#define ORTKV_INTEGER_TABLE(name) generic_##name
#endif
