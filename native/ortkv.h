/* The plain C entry points, for use without ONNX Runtime. docs/twinkv.md defines the tensors. */
#ifndef ORTKV_H
#define ORTKV_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define ORTKV_EXPORT __declspec(dllexport)
#else
#define ORTKV_EXPORT __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* One list for each head. Strides count elements, and 0 shares a list along that axis. */
typedef struct {
  const void* data;
  int64_t batch_stride, head_stride;
} ortkv_head_lists;

typedef struct {
  int64_t batch, heads, n, d, budget;
  int64_t window, sink, recent, max_swaps;
  float threshold;
  int32_t keep_twins;
  int32_t half_keys;          /* keys are float16, not float32 */
  const void* keys;           /* [batch, heads, n, d] */
  ortkv_head_lists retained;  /* int64 [budget] */
  ortkv_head_lists positions; /* int64 [n], or null */
  ortkv_head_lists valid;     /* uint8 [n], or null */
  int64_t* repaired;          /* [batch, heads, budget] */
  int64_t* swaps;             /* [batch, heads, max(0, min(budget, n - budget)), 2] */
  float* swap_best;           /* as swaps */
  int64_t* orphan_count;      /* [batch, heads] */
  int64_t* donor_count;       /* [batch, heads] */
  int64_t* status;            /* [batch, heads] */
} ortkv_twinkv_args;

/* Both repairs return null, or a message that lasts until the thread's next call. A refusal is not
 * such a failure: it is written to `status`. */

/* libortkv_cpu. The repair runs on the calling thread. */
ORTKV_EXPORT const char* ortkv_twinkv_cpu(const ortkv_twinkv_args* args);
ORTKV_EXPORT const char* ortkv_instruction_set(void);
/* Does nothing but multiply-adds in registers, and returns how many FLOPs that was. */
ORTKV_EXPORT double ortkv_fma_burst(int64_t rounds);

/* libortkv_cuda. Tensors and workspace are device memory, the workspace aligned to 16 bytes. The
 * repair is queued on `stream`, a cudaStream_t, and not waited for. */
ORTKV_EXPORT size_t ortkv_twinkv_cuda_workspace(const ortkv_twinkv_args* args);
ORTKV_EXPORT const char* ortkv_twinkv_cuda(const ortkv_twinkv_args* args, void* workspace,
                                           void* stream);

#ifdef __cplusplus
}
#endif
#endif
