set(cuda_sources
  ${PROJECT_SOURCE_DIR}/native/cuda/library.cu ${PROJECT_SOURCE_DIR}/native/cuda/twinkv.cu)
set_source_files_properties(${cuda_sources} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-xc++" COMPILE_DEFINITIONS RegisterCustomOps=register_cuda_operators)
add_library(ortkv_cuda_on_host SHARED ${cuda_sources} device.cpp provider.cpp)
target_compile_definitions(ortkv_cuda_on_host PRIVATE ORTKV_CUDA_ON_HOST)
target_include_directories(ortkv_cuda_on_host PRIVATE .)
target_link_libraries(ortkv_cuda_on_host PRIVATE ortkv_ort)
set_target_properties(ortkv_cuda_on_host PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS ortkv_cuda_on_host LIBRARY DESTINATION ortkv)
