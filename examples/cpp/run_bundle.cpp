// Drives a bundle through ONNX Runtime's own API, with nothing of ortkv.
//
//     run_bundle BUNDLE ANCHORS QUERIES...
//
// ANCHORS and each QUERIES are folders with one NAME.npy for each input. The cache is primed
// once, and each output is written to QUERIES/outputs/SLOT.npy. Where the bundle is a stream, each
// QUERIES is its next step, and the rows that waited for the end go to flush/SLOT.npy in the last.

#include <iostream>

#include "stream.h"

// This example takes cache tensors that no call changes, and the state of a stream.
void check_supported(const Json& manifest) {
  if (manifest["format"] > 2) throw std::runtime_error("This example reads the formats 1 and 2");
  for (const auto& entry : manifest["cache"]) {
    const std::string in_format_1 = entry.value("grows", Json()).is_null() ? "fixed" : "append";
    const std::string update = entry.value("update", in_format_1);
    if (update != "fixed" && update != "replace") throw std::runtime_error("This example does not run the update " + update);
  }
  if (!manifest.value("shape_controls", Json()).empty())
    throw std::runtime_error("This example does not pass controls as shapes. Compile for another target");
  for (const auto& input : manifest["inputs"])
    if (input["role"] == "grow" && !is_stream(manifest))
      throw std::runtime_error("This example takes an input that grows only in a stream");
}

void write_outputs(const Json& manifest, const Values& answers, const Values& primed, const fs::path& folder) {
  fs::create_directories(folder);
  for (const auto& output : manifest["outputs"]) {
    const Values& source = answers.count(output["name"]) ? answers : primed;
    write_npy(folder / (output["slot"].dump() + ".npy"), source.at(output["name"]));
  }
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

  const std::vector<fs::path> folders(arguments + 3, arguments + count);
  if (is_stream(manifest)) {
    Stream stream(manifest, query, primed, anchor_symbols);
    for (const auto& folder : folders) {
      Symbols symbols;
      const Values answers = stream.step(read_inputs(manifest, "query_shape", folder, symbols));
      write_outputs(manifest, answers, primed, folder / "outputs");
    }
    if (const Values rest = stream.flush(); !rest.empty()) write_outputs(manifest, rest, primed, folders.back() / "flush");
    return 0;
  }

  for (const auto& folder : folders) {
    Symbols symbols = anchor_symbols;
    Ort::IoBinding binding(query);
    for (const auto& entry : manifest["cache"]) {  // Binding copies nothing.
      const std::string name = entry["name"];
      binding.BindInput(name.c_str(), primed.at(name));
      if (primed.at(name).IsTensor()) bind_symbols(name, entry["shape"], primed.at(name), symbols);
    }
    const Values answers = run(query, binding, read_inputs(manifest, "query_shape", folder, symbols));
    check_guards(manifest, answers, folder.string());
    write_outputs(manifest, answers, primed, folder / "outputs");
  }
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << '\n';
  return 1;
}
