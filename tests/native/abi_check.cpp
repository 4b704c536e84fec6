// Compiles only if native/ort/api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort/api.h"

using namespace ortkv::ort;

// Spells one of our types with the header's names.
template <class T>
struct Theirs {
  using type = T;
};
template <class T>
using theirs = typename Theirs<T>::type;
template <class T>
struct Theirs<T*> {
  using type = theirs<T>*;
};
template <class T>
struct Theirs<const T> {
  using type = const theirs<T>;
};
template <class Result, class... Parameters>
struct Theirs<Result(Parameters...)> {
  using type = theirs<Result>(theirs<Parameters>...);
};
#define SAME_TYPE(ours, real) \
  template <>                 \
  struct Theirs<ours> {       \
    using type = real;        \
  }
SAME_TYPE(Api, OrtApi);
SAME_TYPE(CustomOp, OrtCustomOp);
SAME_TYPE(Element, ONNXTensorElementDataType);
SAME_TYPE(ErrorCode, OrtErrorCode);
SAME_TYPE(Presence, OrtCustomOpInputOutputCharacteristic);
SAME_TYPE(Memory, OrtMemType);

// Function pointers convert only between equal signatures, apart from noexcept.
#define SAME_SIGNATURE(ours, real, name) \
  static_assert(std::is_convertible_v<decltype(real::name), theirs<decltype(ours::name)>>, #name)

#define CHECK_ENTRY(index, result, name, ...)                              \
  static_assert(offsetof(OrtApi, name) == (index) * sizeof(void*), #name); \
  SAME_SIGNATURE(Functions, OrtApi, name);
ORTKV_API_ENTRIES(CHECK_ENTRY)

#define SAME_FIELD(ours, name)                                             \
  static_assert(offsetof(ours, name) == offsetof(Ort##ours, name), #name); \
  SAME_SIGNATURE(ours, Ort##ours, name)
SAME_FIELD(ApiBase, GetApi);
SAME_FIELD(ApiBase, GetVersionString);
SAME_FIELD(CustomOp, version);
SAME_FIELD(CustomOp, CreateKernel);
SAME_FIELD(CustomOp, GetName);
SAME_FIELD(CustomOp, GetExecutionProviderType);
SAME_FIELD(CustomOp, GetInputType);
SAME_FIELD(CustomOp, GetInputTypeCount);
SAME_FIELD(CustomOp, GetOutputType);
SAME_FIELD(CustomOp, GetOutputTypeCount);
SAME_FIELD(CustomOp, KernelCompute);
SAME_FIELD(CustomOp, KernelDestroy);
SAME_FIELD(CustomOp, GetInputCharacteristic);
SAME_FIELD(CustomOp, GetOutputCharacteristic);
SAME_FIELD(CustomOp, GetInputMemoryType);
SAME_FIELD(CustomOp, GetVariadicInputMinArity);
SAME_FIELD(CustomOp, GetVariadicInputHomogeneity);
SAME_FIELD(CustomOp, GetVariadicOutputMinArity);
SAME_FIELD(CustomOp, GetVariadicOutputHomogeneity);
SAME_FIELD(CustomOp, CreateKernelV2);
SAME_FIELD(CustomOp, KernelComputeV2);
SAME_FIELD(CustomOp, InferOutputShapeFn);
SAME_FIELD(CustomOp, GetStartVersion);
SAME_FIELD(CustomOp, GetEndVersion);
SAME_FIELD(CustomOp, GetMayInplace);
SAME_FIELD(CustomOp, ReleaseMayInplace);
SAME_FIELD(CustomOp, GetAliasMap);
SAME_FIELD(CustomOp, ReleaseAliasMap);

#define SAME_VALUE(ours, real) \
  static_assert(static_cast<int>(ours) == (real) && sizeof(ours) == sizeof(real), #real)
SAME_VALUE(Element::kAny, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
SAME_VALUE(Element::kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
SAME_VALUE(Element::kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
SAME_VALUE(Element::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
SAME_VALUE(Element::kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
SAME_VALUE(Element::kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);
SAME_VALUE(Element::kHalf, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
SAME_VALUE(Element::kBFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);
SAME_VALUE(ErrorCode::kInvalidArgument, ORT_INVALID_ARGUMENT);
SAME_VALUE(Presence::kRequired, INPUT_OUTPUT_REQUIRED);
SAME_VALUE(Presence::kOptional, INPUT_OUTPUT_OPTIONAL);
SAME_VALUE(Memory::kHost, OrtMemTypeCPUInput);
SAME_VALUE(Memory::kProvider, OrtMemTypeDefault);
static_assert(kApiVersion <= ORT_API_VERSION);
