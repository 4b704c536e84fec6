// Parallel loops and scratch memory for the CPU operators.
#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "ort/operator.h"

namespace ortkv::cpu {

// The session's thread pool, or the calling thread where there is no session. How work is cut into
// tasks depends on shapes alone, so results are the same at any thread count.
class Workers {
 public:
  explicit Workers(const OrtKernelContext* context = nullptr) : context_(context) {}

  // `cost` is the whole loop's, in multiply-adds at the full vector rate.
  template <class Task>
  void run(int64_t tasks, double cost, const Task& task) const {
    if (!context_ || tasks < 2 || cost < kWorthWaking) {
      for (int64_t index = 0; index < tasks; ++index) task(index);
      return;
    }
    struct Loop {
      const Task& task;
      std::atomic<bool> out_of_memory{false};
    } loop{task};
    const auto step = [](void* state, size_t index) {
      Loop& shared = *static_cast<Loop*>(state);
      try {
        shared.task(static_cast<int64_t>(index));
      } catch (const std::bad_alloc&) {
        shared.out_of_memory = true;
      }
    };
    ort::check(ort::api.KernelContext_ParallelFor(context_, step, tasks, 0, &loop));
    if (loop.out_of_memory) throw std::bad_alloc();
  }

  // What one element read from memory, or one scalar operation, counts for in `cost`.
  static constexpr double kElementCost = 8;

 private:
  static constexpr double kWorthWaking = 500e3;  // About 5 microseconds.
  const OrtKernelContext* context_;
};

// Uninitialised floats that start on a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t floats = 0) : block_(floats ? new float[floats + 16] : nullptr) {}
  float* data() const {
    return block_.get() + -reinterpret_cast<uintptr_t>(block_.get()) % 64 / sizeof(float);
  }

 private:
  std::unique_ptr<float[]> block_;
};

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

}  // namespace ortkv::cpu
