// A stream's state, with its steps and its flush. docs/bundle.md gives the rules.
#pragma once

#include <cstring>

#include "bundle.h"

inline bool is_stream(const Json& manifest) { return !manifest.value("stream", Json()).is_null(); }

// A tensor with each axis of length 1 repeated as the manifest's `shape` says.
inline Ort::Value repeated(const Ort::Value& value, const Json& shape, const Symbols& symbols) {
  const auto info = value.GetTensorTypeAndShapeInfo();
  const auto from = info.GetShape();
  auto to = from;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (from[axis] != 1) continue;
    for (const Json& factor : shape[axis]) {  // One length, a list of them, or null.
      if (factor.is_number()) to[axis] *= factor.get<int64_t>();
      else if (symbols.count(factor)) to[axis] *= symbols.at(factor);
    }
  }
  auto result = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), to.data(), to.size(), info.GetElementType());
  const size_t count = result.GetTensorTypeAndShapeInfo().GetElementCount();
  const size_t bytes = count ? result.GetTensorSizeInBytes() / count : 0;
  for (size_t index = 0; index < count; ++index) {
    size_t source = 0, rest = index, stride = 1;
    for (size_t axis = to.size(); axis--; rest /= to[axis], stride *= from[axis])
      source += rest % to[axis] % from[axis] * stride;
    std::memcpy(result.GetTensorMutableData<char>() + index * bytes, value.GetTensorData<char>() + source * bytes, bytes);
  }
  return result;
}

class Stream {
 public:
  // The arguments must outlive it. `primed` holds the outputs of `prime`, and is never changed.
  Stream(const Json& manifest, Ort::Session& query, const Values& primed, Symbols anchor_symbols)
      : manifest_(manifest), query_(query), primed_(primed), symbols_(std::move(anchor_symbols)) {}

  // The outputs' rows that became final, perhaps none. A step that throws changes nothing.
  Values step(const Values& inputs) {
    Symbols symbols = symbols_;
    bool has_rows = false;
    for (const auto& input : manifest_["inputs"]) {
      if (input["role"] != "grow") continue;
      const Ort::Value& value = inputs.at(input["name"]);
      bind_symbols(input["name"], input["query_shape"], value, symbols);
      has_rows |= value.GetTensorTypeAndShapeInfo().GetElementCount() > 0;
    }
    if (!has_rows) throw std::runtime_error("A step needs a row");

    const bool first = no_rows_.empty();
    Values answers = first ? call(first_state(symbols), inputs, 0) : call(state_, inputs, 0);
    check_guards(manifest_, answers, "A step");
    for (const auto& entry : manifest_["cache"])
      if (entry["update"] == "replace") state_.insert_or_assign(entry["name"], std::move(answers.at(entry["next"])));
    if (first) settle(inputs, std::move(symbols));
    return answers;
  }

  // The rows that waited for the end. Empty if the model has none, or nothing was stepped.
  // The state is left alone, so steps may go on as if it had not been called.
  Values flush() const {
    if (!manifest_["stream"]["ends"] || no_rows_.empty()) return {};
    Values answers = call(state_, no_rows_, 1);
    check_guards(manifest_, answers, "The stream's end");
    return answers;
  }

 private:
  Values call(const Values& state, const Values& inputs, int64_t end) const {
    Ort::IoBinding binding(query_);
    for (const auto& entry : manifest_["cache"]) {
      const std::string name = entry["name"];
      binding.BindInput(name.c_str(), (entry["update"] == "replace" ? state : primed_).at(name));
    }
    const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const auto control = Ort::Value::CreateTensor(host, &end, 1, nullptr, 0);
    if (end) binding.BindInput(manifest_["controls"].at("end").get<std::string>().c_str(), control);
    return run(query_, binding, inputs);
  }

  Values first_state(const Symbols& symbols) const {
    Values state;
    for (const auto& entry : manifest_["cache"])
      if (entry["update"] == "replace") state.emplace(entry["name"], repeated(primed_.at(entry["name"]), entry["shape"], symbols));
    return state;
  }

  // The first step settles every length but those of the rows, and so the inputs of the flush.
  void settle(const Values& inputs, Symbols symbols) {
    for (const auto& input : manifest_["inputs"]) {
      if (input["role"] != "grow") continue;
      const size_t axis = input["axis"];
      if (input["query_shape"][axis].is_string()) symbols.erase(input["query_shape"][axis].get<std::string>());
      const auto info = inputs.at(input["name"]).GetTensorTypeAndShapeInfo();
      auto shape = info.GetShape();
      shape[axis] = 0;
      no_rows_.emplace(input["name"], Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), info.GetElementType()));
    }
    symbols_ = std::move(symbols);
  }

  const Json& manifest_;
  Ort::Session& query_;
  const Values& primed_;
  Symbols symbols_;
  Values state_, no_rows_;
};
