// Drives a bundle through ONNX Runtime's own API, with nothing of ortkv.
//
//     run_bundle BUNDLE ANCHORS QUERIES...
//
// ANCHORS and each QUERIES are folders with one NAME.npy for each input. The cache is primed
// once, and each output is written to QUERIES/outputs/SLOT.npy.

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "npy.h"

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Values = std::map<std::string, Ort::Value>;
using Symbols = std::map<std::string, int64_t>;

// A symbol has one value across the anchors and the queries. The graphs do not check that.
// (Lengths that are products of symbols are left to the caller here.)
void bind_symbols(const std::string& name, const Json& shape, const Ort::Value& value, Symbols& symbols) {
  const auto actual = value.GetTensorTypeAndShapeInfo().GetShape();
  for (size_t axis = 0; axis < std::min(shape.size(), actual.size()); ++axis) {
    if (!shape[axis].is_string() || shape[axis] == "...") continue;
    const int64_t expected = symbols.emplace(shape[axis], actual[axis]).first->second;
    if (actual[axis] != expected)
      throw std::runtime_error(name + " needs length " + std::to_string(expected) + " on axis " + std::to_string(axis));
  }
}

// The inputs that have a `prime_shape`, or those that have a `query_shape`.
Values read_inputs(const Json& manifest, const char* key, const fs::path& folder, Symbols& symbols) {
  Values values;
  for (const auto& input : manifest["inputs"]) {
    const std::string name = input["name"];
    const auto path = folder / (name + ".npy");
    if (input[key].is_null() || (input["optional"] && !fs::exists(path))) continue;
    bind_symbols(name, input[key], values.emplace(name, read_npy(path)).first->second, symbols);
  }
  return values;
}

Values run(Ort::Session& session, Ort::IoBinding& binding, const Values& inputs) {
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

// This example never steps, so it takes only cache tensors that no call changes.
void check_supported(const Json& manifest) {
  if (manifest["format"] > 2) throw std::runtime_error("This example reads the formats 1 and 2");
  for (const auto& entry : manifest["cache"]) {
    const std::string in_format_1 = entry.value("grows", Json()).is_null() ? "fixed" : "append";
    const std::string update = entry.value("update", in_format_1);
    if (update != "fixed") throw std::runtime_error("This example does not run the update " + update);
  }
  for (const auto& input : manifest["inputs"])
    if (input["role"] == "grow") throw std::runtime_error("This example takes no input that grows");
}

int main(int count, char** arguments) try {
  if (count < 4) throw std::runtime_error("Usage: run_bundle BUNDLE ANCHORS QUERIES...");
  const fs::path bundle = arguments[1];
  const Json manifest = Json::parse(std::ifstream(bundle / "manifest.json"));
  check_supported(manifest);

  Ort::Env env;
  Ort::SessionOptions options;
  // Optional: libortkv_cpu.so, whose path `ortkv doctor` prints. Without it, functions run.
  if (const char* kernels = std::getenv("ORTKV_KERNELS"))
    options.RegisterCustomOpsLibrary(fs::path(kernels).c_str());
  auto open = [&](const char* graph) {
    return Ort::Session(env, (bundle / manifest["graphs"][graph].get<std::string>()).c_str(), options);
  };
  Ort::Session prime = open("prime"), query = open("query");

  Symbols anchor_symbols;
  Ort::IoBinding priming(prime);
  const Values primed = run(prime, priming, read_inputs(manifest, "prime_shape", arguments[2], anchor_symbols));

  for (int index = 3; index < count; ++index) {
    const fs::path folder = arguments[index];
    Symbols symbols = anchor_symbols;
    Ort::IoBinding binding(query);
    for (const auto& entry : manifest["cache"]) {  // Binding copies nothing.
      const std::string name = entry["name"];
      binding.BindInput(name.c_str(), primed.at(name));
      if (primed.at(name).IsTensor()) bind_symbols(name, entry["shape"], primed.at(name), symbols);
    }
    const Values answers = run(query, binding, read_inputs(manifest, "query_shape", folder, symbols));

    for (const auto& guard : manifest["guards"])
      if (!*answers.at(guard["name"]).GetTensorData<bool>())
        throw std::runtime_error(folder.string() + " breaks a guard: " + guard["assumes"].get<std::string>());

    fs::create_directories(folder / "outputs");
    for (const auto& output : manifest["outputs"]) {
      const Values& source = answers.count(output["name"]) ? answers : primed;
      write_npy(folder / "outputs" / (output["slot"].dump() + ".npy"), source.at(output["name"]));
    }
  }
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << '\n';
  return 1;
}
