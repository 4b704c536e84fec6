// A user's own operator library: local.Centre subtracts the mean of all entries.
#include <cstring>
#include <numeric>

#include "ort/api.h"

using namespace ortkv::ort;

namespace {

Functions api;

void centre(void*, OrtKernelContext* context) {
  const OrtValue* input;
  OrtValue* output;
  OrtTensorTypeAndShapeInfo* info;
  size_t rank;
  int64_t shape[8], size = 1;
  float *x, *y;
  api.KernelContext_GetInput(context, 0, &input);
  api.GetTensorTypeAndShape(input, &info);
  api.GetDimensionsCount(info, &rank);
  api.GetDimensions(info, shape, rank);
  api.ReleaseTensorTypeAndShapeInfo(info);
  api.KernelContext_GetOutput(context, 0, shape, rank, &output);
  api.GetTensorMutableData(const_cast<OrtValue*>(input), reinterpret_cast<void**>(&x));
  api.GetTensorMutableData(output, reinterpret_cast<void**>(&y));
  for (size_t axis = 0; axis < rank; ++axis) size *= shape[axis];
  const float mean = std::accumulate(x, x + size, 0.0f) / size;
  for (int64_t i = 0; i < size; ++i) y[i] = x[i] - mean;
}

}  // namespace

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const ApiBase* base) {
  const char* table = reinterpret_cast<const char*>(base->GetApi(kApiVersion));
#define LOAD(index, result, name, ...) \
  std::memcpy(&api.name, table + (index) * sizeof(void*), sizeof(void*));
  ORTKV_API_ENTRIES(LOAD)

  static CustomOp op{};
  op.version = kApiVersion;
  op.CreateKernel = [](const CustomOp*, const Api*, const OrtKernelInfo*) -> void* { return &op; };
  op.GetName = [](const CustomOp*) { return "Centre"; };
  op.GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
  op.GetInputType = op.GetOutputType = [](const CustomOp*, size_t) { return Element::kFloat; };
  op.GetInputTypeCount = op.GetOutputTypeCount = [](const CustomOp*) { return size_t{1}; };
  op.GetInputCharacteristic =
      op.GetOutputCharacteristic = [](const CustomOp*, size_t) { return Presence::kRequired; };
  op.GetInputMemoryType = [](const CustomOp*, size_t) { return Memory::kProvider; };
  op.KernelCompute = centre;
  op.KernelDestroy = [](void*) {};

  OrtCustomOpDomain* domain;
  api.CreateCustomOpDomain("local", &domain);
  api.CustomOpDomain_Add(domain, &op);
  return api.AddCustomOpDomain(options, domain);
}
