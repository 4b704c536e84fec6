// The threads and tensor cores of a pretend GPU.
#include "device.h"

#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "host_platform.h"

namespace ortkv::cuda {
namespace {

constexpr int kWarp = 32;
constexpr size_t kStackBytes = 64 << 10;

struct Barrier {
  int arrived = 0, generation = 0;
};

struct Fiber {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(kStackBytes);
  const Barrier* waits_at = nullptr;
  int generation = 0;
  bool done = false;
};

struct Warp {
  Barrier barrier;
  float a[2][64][16], b[2][64][16];  // Products alternate, so one barrier for each is enough.
};

Fiber fibers[kBlockThreads];
Warp warps[kBlockThreads / kWarp];
Barrier block_barrier;
ucontext_t scheduler;
int running;
const std::function<void(int)>* body;
std::mt19937 shuffler;

void arrive(Barrier& barrier, int party) {
  Fiber& fiber = fibers[running];
  fiber.waits_at = &barrier;
  fiber.generation = barrier.generation;
  if (++barrier.arrived == party) barrier = {0, barrier.generation + 1};
  swapcontext(&fiber.context, &scheduler);
}

void fiber_main() {
  (*body)(running);
  fibers[running].done = true;
}

void reset(Fiber& fiber) {
  fiber.done = false;
  fiber.waits_at = nullptr;
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack.data();
  fiber.context.uc_stack.ss_size = kStackBytes;
  fiber.context.uc_link = &scheduler;
  makecontext(&fiber.context, fiber_main, 0);
}

bool resume(int thread) {
  Fiber& fiber = fibers[thread];
  if (fiber.done || (fiber.waits_at && fiber.waits_at->generation == fiber.generation))
    return false;
  running = thread;
  swapcontext(&scheduler, &fiber.context);
  return true;
}

void unpack(uint32_t word, float* pair) {
  pair[0] = from_half(word & 0xffff);
  pair[1] = from_half(word >> 16);
}

}  // namespace

std::vector<int64_t> shuffled(int64_t count) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

void run_block(const std::function<void(int)>& thread_body) {
  body = &thread_body;
  block_barrier = {};
  for (Warp& warp : warps) warp.barrier = {};
  for (Fiber& fiber : fibers) reset(fiber);
  for (bool progress = true; progress;) {
    progress = false;
    for (const int64_t thread : shuffled(kBlockThreads)) progress |= resume(thread);
  }
  for (const Fiber& fiber : fibers) {
    if (!fiber.done) throw std::logic_error("some threads never reached a barrier");
  }
}

void sync_block() { arrive(block_barrier, kBlockThreads); }
void sync_warp() { arrive(warps[running / kWarp].barrier, kWarp); }

// The fragments of mma.m16n8k16, from the PTX manual: with g = lane / 4 and t = 2 * (lane % 4),
//   A's registers hold (row g, column t), (g + 8, t), (g, t + 8), (g + 8, t + 8), and t + 1 of each
//   B's registers hold (row t, column g) and (t + 8, g), and t + 1 of each
//   C's registers hold (row g, column t), (g, t + 1), (g + 8, t), (g + 8, t + 1)
void warp_multiply(float (&sums)[4][8][4], const Fragment (&a)[4], const Fragment (&b)[4]) {
  Warp& warp = warps[running / kWarp];
  const int g = running % kWarp / 4, t = running % 4 * 2, turn = warp.barrier.generation % 2;
  const bool faulty = fault_is("layout");
  for (int i = 0; i < 4; ++i) {
    float(*left)[16] = warp.a[turn] + 16 * i, (*right)[16] = warp.b[turn] + 16 * i;
    unpack(a[i].x, &left[g][t]);
    unpack(faulty ? a[i].z : a[i].y, &left[g + 8][t]);
    unpack(faulty ? a[i].y : a[i].z, &left[g][t + 8]);
    unpack(a[i].w, &left[g + 8][t + 8]);
    unpack(b[i].x, &right[g][t]);
    unpack(b[i].y, &right[g][t + 8]);
    unpack(b[i].z, &right[g + 8][t]);
    unpack(b[i].w, &right[g + 8][t + 8]);
  }
  sync_warp();
  for (int i = 0; i < 4; ++i) {
    for (int j = 0; j < 8; ++j) {
      for (int c = 0; c < 4; ++c) {
        const float* row = warp.a[turn][16 * i + g + c / 2 * 8];
        const float* column = warp.b[turn][8 * j + t + c % 2];
        double exact = sums[i][j][c];
        for (int k = 0; k < 16; ++k) exact += row[k] * column[k];
        // Tensor cores may round towards zero, which is the worse case.
        const float nearest = static_cast<float>(exact);
        sums[i][j][c] =
            std::abs(nearest) > std::abs(exact) ? std::nextafter(nearest, 0.f) : nearest;
      }
    }
  }
}

uint16_t to_half(float value) {
  const _Float16 half = static_cast<_Float16>(value);
  uint16_t bits;
  std::memcpy(&bits, &half, sizeof bits);
  return bits;
}

float from_half(uint16_t bits) {
  static const std::vector<float> table = [] {
    std::vector<float> values;
    for (uint32_t each = 0; each <= 0xffff; ++each) {
      const uint16_t pattern = static_cast<uint16_t>(each);
      _Float16 half;
      std::memcpy(&half, &pattern, sizeof half);
      values.push_back(half);
    }
    return values;
  }();
  return table[bits];
}

}  // namespace ortkv::cuda
