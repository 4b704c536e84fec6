cmake_minimum_required(VERSION 3.18)
project(run_bundle CXX)

find_package(nlohmann_json REQUIRED)
find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(run_bundle run_bundle.cpp)
target_compile_features(run_bundle PRIVATE cxx_std_17)
target_include_directories(run_bundle SYSTEM PRIVATE ${ORT_INCLUDE})
# A package from conda brings a newer libstdc++ than the system's, and needs it.
get_filename_component(ORT_LIBRARY_DIR ${ORT_LIBRARY} DIRECTORY)
target_link_directories(run_bundle PRIVATE ${ORT_LIBRARY_DIR})
target_link_libraries(run_bundle PRIVATE ${ORT_LIBRARY} nlohmann_json::nlohmann_json)
