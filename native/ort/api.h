// The part of ONNX Runtime's C API that the kernels use, declared here so that a build needs no
// header. The API is a table of function pointers that only ever grows at its end.
// tests/native/abi_check.cpp compares everything in this file with the real header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace ortkv::ort {

constexpr uint32_t kApiVersion = 20;

enum class Element : int {
  kAny = 0, kFloat = 1, kUint8 = 2, kInt8 = 3, kInt16 = 5, kInt32 = 6, kInt64 = 7, kBool = 9,
  kHalf = 10, kBFloat = 16
};
enum class ErrorCode : int { kInvalidArgument = 2 };
enum class Presence : int { kRequired = 0, kOptional = 1 };
enum class Memory : int { kHost = -2, kProvider = 0 };

struct Api;

struct ApiBase {
  const Api* (*GetApi)(uint32_t);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  void* (*CreateKernel)(const CustomOp*, const Api*, const OrtKernelInfo*);
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  Element (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  Element (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void (*KernelCompute)(void*, OrtKernelContext*);
  void (*KernelDestroy)(void*);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  Memory (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const Api*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  OrtStatus* (*InferOutputShapeFn)(const CustomOp*, OrtShapeInferContext*);
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  size_t (*GetMayInplace)(int**, int**);
  void (*ReleaseMayInplace)(int*, int*);
  size_t (*GetAliasMap)(int**, int**);
  void (*ReleaseAliasMap)(int*, int*);
};

// ENTRY(index in the table, result, name, parameters...)
// clang-format off
#define ORTKV_API_ENTRIES(ENTRY) \
  ENTRY(0, OrtStatus*, CreateStatus, ErrorCode, const char*) \
  ENTRY(2, const char*, GetErrorMessage, const OrtStatus*) \
  ENTRY(26, OrtStatus*, CreateCustomOpDomain, const char*, OrtCustomOpDomain**) \
  ENTRY(27, OrtStatus*, CustomOpDomain_Add, OrtCustomOpDomain*, const CustomOp*) \
  ENTRY(28, OrtStatus*, AddCustomOpDomain, OrtSessionOptions*, OrtCustomOpDomain*) \
  ENTRY(51, OrtStatus*, GetTensorMutableData, OrtValue*, void**) \
  ENTRY(60, OrtStatus*, GetTensorElementType, const OrtTensorTypeAndShapeInfo*, Element*) \
  ENTRY(61, OrtStatus*, GetDimensionsCount, const OrtTensorTypeAndShapeInfo*, size_t*) \
  ENTRY(62, OrtStatus*, GetDimensions, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t) \
  ENTRY(65, OrtStatus*, GetTensorTypeAndShape, const OrtValue*, OrtTensorTypeAndShapeInfo**) \
  ENTRY(75, OrtStatus*, AllocatorAlloc, OrtAllocator*, size_t, void**) \
  ENTRY(76, OrtStatus*, AllocatorFree, OrtAllocator*, void*) \
  ENTRY(85, OrtStatus*, KernelInfoGetAttribute_float, const OrtKernelInfo*, const char*, float*) \
  ENTRY(86, OrtStatus*, KernelInfoGetAttribute_int64, const OrtKernelInfo*, const char*, int64_t*) \
  ENTRY(88, OrtStatus*, KernelContext_GetInputCount, const OrtKernelContext*, size_t*) \
  ENTRY(90, OrtStatus*, KernelContext_GetInput, const OrtKernelContext*, size_t, const OrtValue**) \
  ENTRY(91, OrtStatus*, KernelContext_GetOutput, OrtKernelContext*, size_t, const int64_t*, \
        size_t, OrtValue**) \
  ENTRY(93, void, ReleaseStatus, OrtStatus*) \
  ENTRY(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo*) \
  ENTRY(132, void, ReleaseAllocator, OrtAllocator*) \
  ENTRY(193, OrtStatus*, KernelContext_GetGPUComputeStream, const OrtKernelContext*, void**) \
  ENTRY(194, OrtStatus*, GetTensorMemoryInfo, const OrtValue*, const OrtMemoryInfo**) \
  ENTRY(253, OrtStatus*, KernelContext_GetAllocator, const OrtKernelContext*, \
        const OrtMemoryInfo*, OrtAllocator**) \
  ENTRY(274, OrtStatus*, KernelContext_ParallelFor, const OrtKernelContext*, \
        void (*)(void*, size_t), size_t, size_t, void*)
// clang-format on

// The entries above, picked out of ONNX Runtime's table.
struct Functions {
#define ORTKV_DECLARE(index, result, name, ...) result (*name)(__VA_ARGS__);
  ORTKV_API_ENTRIES(ORTKV_DECLARE)
#undef ORTKV_DECLARE
};

}  // namespace ortkv::ort
