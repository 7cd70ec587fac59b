// A counting sort with a block for each expert. Every block reads all the choices, which L2 holds, so that one launch
// does it, with no workspace and no atomics.
#include "cuda/reduce.cuh"
#include "cuda/status.cuh"
#include "experts/experts.h"

namespace apex::experts {
namespace {

using namespace cuda;

constexpr int kThreads = kMaxWarps * kWarpSize;
constexpr int kLoads = 8;  // that a thread has in flight
constexpr uint64_t kPastTheEnd = ~uint64_t{0};

struct AddCounts {
  __device__ __forceinline__ int2 operator()(int2 a, int2 b) const { return {a.x + b.x, a.y + b.y}; }
};

// Calls `use(pair, its expert)` in every lane of the warp, for 32 adjacent pairs at a time and in order. Read as
// unsigned, a negative choice is beyond every expert.
template <class Use>
__device__ __forceinline__ void walk(const int64_t* chosen, int64_t begin, int64_t end, Use use) {
  for (; begin < end; begin += kLoads * kWarpSize) {
    const int64_t first = begin + threadIdx.x % kWarpSize;
    uint64_t keys[kLoads];
    APEX_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int64_t pair = first + i * kWarpSize;
      keys[i] = pair < end ? static_cast<uint64_t>(chosen[pair]) : kPastTheEnd;
    }
    APEX_UNROLL
    for (int i = 0; i < kLoads; ++i) use(first + i * kWarpSize, keys[i]);
  }
}

__global__ void __launch_bounds__(kThreads) sort_kernel(const Routing routing, const int64_t* chosen, int32_t* ends) {
  __shared__ int2 of_warp[kMaxWarps];
  const uint64_t expert = blockIdx.x, experts = gridDim.x;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  // Each warp has a run of adjacent pairs.
  const int64_t pairs = routing.pairs(), run = ceil_div(pairs, kThreads) * kWarpSize;
  const int64_t begin = warp * run, end = begin + run < pairs ? begin + run : pairs;

  int2 counts = {0, 0};  // of the pairs of earlier experts, and of this one
  walk(chosen, begin, end, [&](int64_t, uint64_t key) {
    counts.x += key < expert;
    counts.y += key == expert;
  });
  counts = warp_reduce(counts, AddCounts{});
  if (lane == 0) of_warp[warp] = counts;
  __syncthreads();

  // This warp's first row, and the end of the expert's.
  counts = of_warp[lane];
  const int2 bounds = warp_reduce(int2{counts.x + (lane < warp ? counts.y : 0), counts.x + counts.y}, AddCounts{});
  if (threadIdx.x == 0) ends[expert] = bounds.y;

  int32_t next = bounds.x;
  walk(chosen, begin, end, [&](int64_t pair, uint64_t key) {
    const unsigned own = __ballot_sync(kAllLanes, key == expert);
    if (key == expert) {
      routing.rows[pair] = next + __popc(own & ((1u << lane) - 1));
    } else if (expert == 0 && key >= experts && pair < end) {
      routing.rows[pair] = kNoRow;
    }
    next += __popc(own);
  });
}

}  // namespace

Status sort(const Routing& routing, const int64_t* chosen, int32_t experts, int32_t* ends, Stream stream) {
  sort_kernel<<<experts, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(routing, chosen, ends);
  return last_launch();
}

}  // namespace apex::experts
