// Just enough of .npy for the example: float32 and int64, in C order, on a little-endian machine.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <fstream>
#include <regex>

inline Ort::Value read_npy(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string header;
  std::getline(file.ignore(10), header);
  const std::regex pattern(R"('<(f4|i8)', 'fortran_order': False, 'shape': \((.*)\))"), number(R"(\d+)");
  std::smatch found;
  if (!std::regex_search(header, found, pattern))
    throw std::runtime_error(path.string() + " is not a float32 or int64 .npy file in C order");
  std::vector<int64_t> shape;
  for (std::sregex_iterator n(found[2].first, found[2].second, number), end; n != end; ++n)
    shape.push_back(std::stoll(n->str()));
  auto type = found[1] == "f4" ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT : ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
  auto value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), type);
  if (!file.read(value.GetTensorMutableData<char>(), value.GetTensorSizeInBytes()))
    throw std::runtime_error(path.string() + " is cut short");
  return value;
}

inline void write_npy(const std::filesystem::path& path, const Ort::Value& value) {
  const auto info = value.GetTensorTypeAndShapeInfo();
  const bool floats = info.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  if (!floats && info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64)
    throw std::runtime_error(path.string() + " would be neither float32 nor int64");
  std::string header = floats ? "{'descr': '<f4'" : "{'descr': '<i8'";
  header += ", 'fortran_order': False, 'shape': (";
  for (int64_t length : info.GetShape()) header += std::to_string(length) + ",";
  header += ")}";
  header.resize(245, ' ');
  std::ofstream file(path, std::ios::binary);
  file.write("\x93NUMPY\x01\x00\xf6\x00", 10) << header << '\n';
  if (!file.write(value.GetTensorData<char>(), value.GetTensorSizeInBytes()).flush())
    throw std::runtime_error("Cannot write " + path.string());
}
