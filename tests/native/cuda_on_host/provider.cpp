// The stream and allocator of a pretend CUDA provider, put over the CPU provider's own.
#include <stdexcept>
#include <string>

#include "device.h"
#include "host_platform.h"
#include "ort/operator.h"
#include "ortkv.h"

namespace ortkv::cuda {
namespace {

using Stream = std::vector<std::function<void()>>;

Stream provider_stream;
std::string fault;
ort::Functions real;

// What the tests read, in this order.
struct Ledger {
  int64_t on_provider_stream, on_default_stream;
  int64_t allocations, live_blocks, live_allocators, freed_while_in_use;
} ledger;

// Work on the default stream runs at once, as if the caller had waited.
void queue(void* stream, int64_t count, std::function<void()> work) {
  if (count <= 0) throw std::runtime_error("CUDA: invalid configuration argument");
  if (fault_is("launch") && !provider_stream.empty()) throw std::runtime_error("CUDA: no launch");
  ++(stream == &provider_stream ? ledger.on_provider_stream : ledger.on_default_stream);
  stream ? static_cast<Stream*>(stream)->push_back(std::move(work)) : work();
}

void replace_provider_functions() {
  real = ort::api;
  ort::api.KernelContext_GetGPUComputeStream = [](const OrtKernelContext*, void** stream) {
    *stream = &provider_stream;
    return static_cast<OrtStatus*>(nullptr);
  };
  ort::api.KernelContext_GetAllocator = [](const OrtKernelContext* context,
                                           const OrtMemoryInfo* device, OrtAllocator** allocator) {
    ++ledger.live_allocators;
    return real.KernelContext_GetAllocator(context, device, allocator);
  };
  ort::api.ReleaseAllocator = [](OrtAllocator* allocator) {
    --ledger.live_allocators;
    real.ReleaseAllocator(allocator);
  };
  ort::api.AllocatorAlloc = [](OrtAllocator* allocator, size_t bytes, void** block) {
    if (fault_is("memory")) return real.CreateStatus(ort::ErrorCode::kInvalidArgument, "no memory");
    ++ledger.allocations;
    ++ledger.live_blocks;
    OrtStatus* status = real.AllocatorAlloc(allocator, bytes, block);
    if (!status) std::memset(*block, 0x7f, bytes);  // An arena does not hand out zeros.
    return status;
  };
  ort::api.AllocatorFree = [](OrtAllocator* allocator, void* block) {
    --ledger.live_blocks;
    ledger.freed_while_in_use += !provider_stream.empty();
    return real.AllocatorFree(allocator, block);
  };
}

}  // namespace

bool fault_is(const char* name) { return fault == name; }

void wait_for(void* stream) {
  if (!stream) return;
  const Stream pending = std::move(*static_cast<Stream*>(stream));
  for (const auto& work : pending) work();
  if (fault_is("run")) throw std::runtime_error("CUDA: failed while running");
}

void for_each_block(void* stream, int64_t blocks, std::function<void(int64_t, int)> step) {
  queue(stream, blocks, [=] {
    for (const int64_t block : shuffled(blocks))
      run_block([&](int thread) { step(block, thread); });
  });
}

void for_each_index(void* stream, int64_t count, std::function<void(int64_t)> step) {
  queue(stream, count, [=] {
    for (const int64_t index : shuffled(count)) step(index);
  });
}

}  // namespace ortkv::cuda

extern "C" {

// native/cuda/library.cu's RegisterCustomOps, renamed by the build.
OrtStatus* register_cuda_operators(OrtSessionOptions*, const ortkv::ort::ApiBase*);

ORTKV_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                          const ortkv::ort::ApiBase* base) {
  OrtStatus* status = register_cuda_operators(options, base);
  [[maybe_unused]] static const bool once = (ortkv::cuda::replace_provider_functions(), true);
  return status;
}

ORTKV_EXPORT void ortkv_host_inject(const char* fault) { ortkv::cuda::fault = fault; }

// Copies the ledger out and clears it.
ORTKV_EXPORT void ortkv_host_take_ledger(int64_t* six_counts) {
  std::memcpy(six_counts, &ortkv::cuda::ledger, sizeof ortkv::cuda::ledger);
  ortkv::cuda::ledger = {};
}
}
