#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace ortkv::cuda {

std::vector<int64_t> shuffled(int64_t count);
void run_block(const std::function<void(int thread)>& thread_body);
// Whether a test asked for this fault, with ortkv_host_inject().
bool fault_is(const char* name);

}  // namespace ortkv::cuda
