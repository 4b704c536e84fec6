// TwinKVRepair for the CUDA provider, on the provider's stream and with its allocator.
#include <memory>

#include "cuda/platform.h"
#include "errors.h"
#include "twinkv/node.h"

namespace ortkv::cuda {
namespace {

using ort::api;

// Memory on the device that holds `neighbour`, for work that is queued on `stream`.
class StreamMemory {
 public:
  StreamMemory(const ort::Call& call, const ort::Tensor& neighbour, size_t bytes, void* stream)
      : allocator_(nullptr, api.ReleaseAllocator), stream_(stream) {
    const OrtMemoryInfo* device = nullptr;
    OrtAllocator* allocator = nullptr;
    ort::check(api.GetTensorMemoryInfo(neighbour.value, &device));
    ort::check(api.KernelContext_GetAllocator(call.context(), device, &allocator));
    allocator_.reset(allocator);
    ort::check(api.AllocatorAlloc(allocator, bytes, &data_));
    if (!data_) throw std::bad_alloc();
  }

  // The allocator knows nothing of the stream, and may give the block straight to another run.
  ~StreamMemory() {
    message_if_fails([&] { wait_for(stream_); });
    if (OrtStatus* status = api.AllocatorFree(allocator_.get(), data_)) api.ReleaseStatus(status);
  }

  void* data() const { return data_; }

 private:
  std::unique_ptr<OrtAllocator, void (*)(OrtAllocator*)> allocator_;
  void* stream_;
  void* data_ = nullptr;
};

void repair(const ort::Call& call) {
  const twinkv::Args args = twinkv::read_node(call);
  if (args.batch * args.heads == 0) return;
  void* stream = nullptr;
  ort::check(api.KernelContext_GetGPUComputeStream(call.context(), &stream));
  const StreamMemory workspace(call, call.input(0), ortkv_twinkv_cuda_workspace(&args), stream);
  if (const char* failure = ortkv_twinkv_cuda(&args, workspace.data(), stream)) {
    throw std::runtime_error(failure);
  }
  wait_for(stream);  // Here, unlike in the destructor, a failure is reported.
}

std::vector<ort::Operator> operators() {
  return {twinkv::signature(kProvider, [](const ort::Attributes&) { return ort::Kernel(repair); })};
}

}  // namespace
}  // namespace ortkv::cuda

extern "C" ORTKV_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                     const ortkv::ort::ApiBase* base) {
  return ortkv::ort::register_operators(options, base, ortkv::cuda::operators);
}
