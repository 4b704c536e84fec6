/* The CPU entry point from plain C: rows 0 and 1 are twins, and row 2 is an orphan. */
#include <stdio.h>

#include "ortkv.h"

int main(void) {
  const float keys[3][2] = {{1, 0}, {2, 0}, {0, 1}};
  const int64_t retained[2] = {1, 0};
  int64_t repaired[2], swaps[2], orphans, donors, status;
  float best[2];
  const ortkv_twinkv_args args = {
      .batch = 1, .heads = 1, .n = 3, .d = 2, .budget = 2, .max_swaps = 9, .threshold = 0.85f,
      .keys = keys, .retained = {.data = retained}, .repaired = repaired, .swaps = swaps,
      .swap_best = best, .orphan_count = &orphans, .donor_count = &donors, .status = &status};
  const char* failure = ortkv_twinkv_cpu(&args);
  if (failure) return puts(failure), 1;
  printf("C entry point on %s\n", ortkv_instruction_set());
  return !(status == 0 && repaired[0] == 1 && repaired[1] == 2 && swaps[0] == 2 && swaps[1] == 0 &&
           best[0] == 0 && best[1] == 1 && orphans == 1 && donors == 2 && ortkv_fma_burst(9) > 0);
}
