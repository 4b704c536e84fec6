#include "ort/operator.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "errors.h"

namespace ortkv::ort {

Functions api;

void check(OrtStatus* status) {
  if (!status) return;
  const std::unique_ptr<OrtStatus, void (*)(OrtStatus*)> owned(status, api.ReleaseStatus);
  throw std::runtime_error(api.GetErrorMessage(status));
}

int64_t Tensor::size() const {
  int64_t product = 1;
  for (size_t axis = 0; axis < rank; ++axis) product *= shape[axis];
  return product;
}

int64_t Tensor::broadcast_stride(size_t axis) const {
  int64_t stride = shape[axis] != 1;
  for (size_t later = axis + 1; later < rank; ++later) stride *= shape[later];
  return stride;
}

bool Tensor::broadcasts_to(std::initializer_list<int64_t> target) const {
  const auto fits = [](int64_t wanted, int64_t own) { return own == wanted || own == 1; };
  return rank == target.size() && std::equal(target.begin(), target.end(), shape.begin(), fits);
}

bool Tensor::has_shape(std::initializer_list<int64_t> target) const {
  return rank == target.size() && std::equal(target.begin(), target.end(), shape.begin());
}

void Tensor::require(bool ok, const char* expected) const {
  if (ok) return;
  std::string lengths;
  for (size_t axis = 0; axis < rank; ++axis) {
    lengths += (axis ? ", " : "") + std::to_string(shape[axis]);
  }
  throw std::invalid_argument(std::string(name) + " has shape [" + lengths + "], expected " +
                              expected);
}

Tensor Call::input(size_t index) const {
  Tensor tensor;
  tensor.name = op_.inputs[index].name;
  size_t given = 0;
  check(api.KernelContext_GetInputCount(context_, &given));
  if (index < given) check(api.KernelContext_GetInput(context_, index, &tensor.value));
  if (!tensor.value) {
    if (op_.inputs[index].presence == Presence::kOptional) return tensor;
    throw std::invalid_argument(std::string(tensor.name) + " is missing");
  }

  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api.GetTensorTypeAndShape(tensor.value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owned(
      info, api.ReleaseTensorTypeAndShapeInfo);
  check(api.GetTensorElementType(info, &tensor.element));
  check(api.GetDimensionsCount(info, &tensor.rank));
  if (tensor.rank > Tensor::kMaxRank) {
    throw std::invalid_argument(std::string(tensor.name) + " has too many axes");
  }
  check(api.GetDimensions(info, tensor.shape.data(), tensor.rank));
  check(api.GetTensorMutableData(const_cast<OrtValue*>(tensor.value), &tensor.bytes));
  return tensor;
}

Tensor Call::output(size_t index, const int64_t* shape, size_t rank) const {
  OrtValue* value = nullptr;
  check(api.KernelContext_GetOutput(context_, index, shape, rank, &value));
  if (!value) throw std::invalid_argument("output " + std::to_string(index) + " has no name");
  Tensor tensor;
  tensor.value = value;
  tensor.element = op_.outputs[index];
  tensor.rank = rank;
  std::copy_n(shape, rank, tensor.shape.begin());
  check(api.GetTensorMutableData(value, &tensor.bytes));
  return tensor;
}

float Attributes::required_float(const char* name) const {
  float value = 0;
  if (OrtStatus* missing = api.KernelInfoGetAttribute_float(info_, name, &value)) {
    api.ReleaseStatus(missing);
    throw std::invalid_argument(std::string("the float attribute ") + name + " is missing");
  }
  return value;
}

int64_t Attributes::integer(const char* name, int64_t fallback) const {
  int64_t value = 0;
  OrtStatus* missing = api.KernelInfoGetAttribute_int64(info_, name, &value);
  if (!missing) return value;
  api.ReleaseStatus(missing);
  return fallback;
}

namespace {

struct Registered : CustomOp {
  Operator op;
};

struct Node {
  const Operator& op;
  Kernel kernel;
};

const Operator& of(const CustomOp* table) { return static_cast<const Registered*>(table)->op; }

template <class Action>
OrtStatus* status_of(Action&& action) {
  const char* message = message_if_fails(action);
  return message ? api.CreateStatus(ErrorCode::kInvalidArgument, message) : nullptr;
}

CustomOp callbacks() {
  CustomOp table{};
  table.version = kApiVersion;
  table.GetName = [](const CustomOp* self) { return of(self).name; };
  table.GetExecutionProviderType = [](const CustomOp* self) { return of(self).provider; };
  table.GetInputTypeCount = [](const CustomOp* self) { return of(self).inputs.size(); };
  table.GetOutputTypeCount = [](const CustomOp* self) { return of(self).outputs.size(); };
  table.GetInputType = [](const CustomOp* self, size_t i) { return of(self).inputs[i].element; };
  table.GetOutputType = [](const CustomOp* self, size_t i) { return of(self).outputs[i]; };
  table.GetInputCharacteristic = [](const CustomOp* self, size_t i) {
    return of(self).inputs[i].presence;
  };
  table.GetOutputCharacteristic = [](const CustomOp*, size_t) { return Presence::kRequired; };
  table.GetInputMemoryType = [](const CustomOp* self, size_t i) {
    return of(self).inputs[i].memory;
  };
  table.GetStartVersion = [](const CustomOp*) { return 1; };
  table.GetEndVersion = [](const CustomOp*) { return INT32_MAX; };
  table.CreateKernelV2 = [](const CustomOp* self, const Api*, const OrtKernelInfo* info,
                            void** node) {
    return status_of([&] { *node = new Node{of(self), of(self).make_kernel(Attributes(info))}; });
  };
  table.KernelComputeV2 = [](void* state, OrtKernelContext* context) {
    const Node& node = *static_cast<Node*>(state);
    return status_of([&] { node.kernel(Call(node.op, context)); });
  };
  table.KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  return table;
}

void load_functions(const Api* table) {
  const char* entries = reinterpret_cast<const char*>(table);
#define ORTKV_LOAD(index, result, name, ...) \
  std::memcpy(&api.name, entries + (index) * sizeof(void*), sizeof(void*));
  ORTKV_API_ENTRIES(ORTKV_LOAD)
#undef ORTKV_LOAD
}

// Sessions point into the domain for as long as they live, so it is never released.
OrtCustomOpDomain* make_domain(const std::vector<Operator>& operators) {
  OrtCustomOpDomain* domain = nullptr;
  check(api.CreateCustomOpDomain("ortkv", &domain));
  for (const Operator& op : operators) {
    check(api.CustomOpDomain_Add(domain, new Registered{callbacks(), op}));
  }
  return domain;
}

}  // namespace

OrtStatus* register_operators(OrtSessionOptions* options, const ApiBase* base,
                              std::vector<Operator> (*operators)()) {
  const Api* table = base->GetApi(kApiVersion);
  if (!table) {
    // CreateStatus comes first in every version's table.
    std::memcpy(&api.CreateStatus, base->GetApi(1), sizeof(void*));
    return api.CreateStatus(ErrorCode::kInvalidArgument, "ortkv needs ONNX Runtime 1.20 or newer");
  }
  [[maybe_unused]] static const bool loaded = (load_functions(table), true);
  return status_of([&] {
    static OrtCustomOpDomain* const domain = make_domain(operators());
    check(api.AddCustomOpDomain(options, domain));
  });
}

}  // namespace ortkv::ort
