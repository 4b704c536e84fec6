// What every bundle needs: its inputs checked against the manifest, a run, and its guards.
#pragma once

#include <map>
#include <nlohmann/json.hpp>

#include "npy.h"

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Values = std::map<std::string, Ort::Value>;
using Symbols = std::map<std::string, int64_t>;

// A symbol has one value across the anchors and the queries. The graphs do not check that.
// (Lengths that are products of symbols are left to the caller here.)
inline void bind_symbols(const std::string& name, const Json& shape, const Ort::Value& value, Symbols& symbols) {
  const auto actual = value.GetTensorTypeAndShapeInfo().GetShape();
  for (size_t axis = 0; axis < std::min(shape.size(), actual.size()); ++axis) {
    if (!shape[axis].is_string() || shape[axis] == "...") continue;
    const int64_t expected = symbols.emplace(shape[axis], actual[axis]).first->second;
    if (actual[axis] != expected)
      throw std::runtime_error(name + " needs length " + std::to_string(expected) + " on axis " + std::to_string(axis));
  }
}

// The inputs that have a `prime_shape` and do not grow, or those that have a `query_shape`.
inline Values read_inputs(const Json& manifest, const std::string& key, const fs::path& folder, Symbols& symbols) {
  Values values;
  for (const auto& input : manifest["inputs"]) {
    const std::string name = input["name"];
    const auto path = folder / (name + ".npy");
    if (key == "prime_shape" && input["role"] == "grow") continue;
    if (input[key].is_null() || (input["optional"] && !fs::exists(path))) continue;
    bind_symbols(name, input[key], values.emplace(name, read_npy(path)).first->second, symbols);
  }
  return values;
}

inline Values run(Ort::Session& session, Ort::IoBinding& binding, const Values& inputs) {
  const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  for (const auto& [name, value] : inputs) binding.BindInput(name.c_str(), value);
  for (const auto& name : session.GetOutputNames()) binding.BindOutput(name.c_str(), host);
  session.Run(Ort::RunOptions(), binding);
  Values outputs;
  auto names = binding.GetOutputNames();
  auto values = binding.GetOutputValues();
  for (size_t i = 0; i < names.size(); ++i) outputs.emplace(names[i], std::move(values[i]));
  return outputs;
}

inline void check_guards(const Json& manifest, const Values& answers, const std::string& call) {
  for (const auto& guard : manifest["guards"])
    if (!*answers.at(guard["name"]).GetTensorData<bool>())
      throw std::runtime_error(call + " breaks a guard: " + guard["assumes"].get<std::string>());
}
