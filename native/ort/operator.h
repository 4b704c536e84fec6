// Custom operators without the boilerplate: an operator is a signature and a function.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "ort/api.h"

namespace ortkv::ort {

// Filled in by the first register_operators().
extern Functions api;

// Turns a failed call into an exception.
void check(OrtStatus* status);

struct Tensor {
  static constexpr size_t kMaxRank = 8;

  const char* name = "";
  const OrtValue* value = nullptr;  // Null for an optional input that was left out.
  void* bytes = nullptr;
  Element element = Element::kAny;
  size_t rank = 0;
  std::array<int64_t, kMaxRank> shape{};

  template <class T>
  T* data() const {
    return static_cast<T*>(bytes);
  }
  int64_t size() const;
  // Elements between neighbours on an axis, or 0 where the axis has length 1 and so broadcasts.
  int64_t broadcast_stride(size_t axis) const;
  bool broadcasts_to(std::initializer_list<int64_t> target) const;
  bool has_shape(std::initializer_list<int64_t> target) const;
  // Unless `ok`, throws "<name> has shape [...], expected <expected>".
  void require(bool ok, const char* expected) const;

  template <class T>
  T scalar() const {
    require(size() == 1, "one element");
    return *data<T>();
  }
};

struct Port {
  const char* name;
  Element element;
  Presence presence = Presence::kRequired;
  Memory memory = Memory::kProvider;
};

struct Operator;

// One run of one node.
class Call {
 public:
  Call(const Operator& op, OrtKernelContext* context) : op_(op), context_(context) {}
  Tensor input(size_t index) const;
  Tensor output(size_t index, const int64_t* shape, size_t rank) const;
  Tensor output(size_t index, std::initializer_list<int64_t> shape) const {
    return output(index, shape.begin(), shape.size());
  }
  OrtKernelContext* context() const { return context_; }

 private:
  const Operator& op_;
  OrtKernelContext* context_;
};

class Attributes {
 public:
  explicit Attributes(const OrtKernelInfo* info) : info_(info) {}
  float required_float(const char* name) const;
  int64_t integer(const char* name, int64_t fallback) const;

 private:
  const OrtKernelInfo* info_;
};

// Several threads may run one kernel at once, so it keeps no state.
using Kernel = std::function<void(const Call&)>;

struct Operator {
  const char* name;
  const char* provider;
  std::vector<Port> inputs;
  std::vector<Element> outputs;
  Kernel (*make_kernel)(const Attributes&);
};

// Adds a library's operators to a session's options, in the domain "ortkv".
OrtStatus* register_operators(OrtSessionOptions* options, const ApiBase* base,
                              std::vector<Operator> (*operators)());

}  // namespace ortkv::ort
