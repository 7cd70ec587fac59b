// Reductions along rows that need not be a block's whole warps: they may share a warp, straddle warps or, from Hopper
// on, be shared by the blocks of a cluster. Grids are (blocks per row, ...). Blocks are (threads per row, rows), or
// (lanes, warps) where rows share a warp.
#pragma once

#include "cuda/rows.cuh"
#include "cuda/shared.cuh"

namespace apex::norm {

using namespace cuda;

constexpr int kQuad = 4;        // the threads of a row that straddles warps are a multiple of this
constexpr int kMaxPosts = 192;  // warps in a cluster, or quads in a block
constexpr int kMaxRowWarps = kMaxRowThreads / kWarpSize;
constexpr int kPortableCluster = 8;  // the most blocks that every card with clusters allows

inline cudaLaunchAttribute cluster_of(unsigned blocks) {
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {blocks, 1, 1};
  return attribute;
}

// Makes the assembler keep a value in a register, where it would work it out again at each use.
__device__ __forceinline__ int pinned(int value) { return __shfl_xor_sync(kAllLanes, value, 0); }

__device__ __forceinline__ int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// A thread's place in a block whose rows have `threads` each. The lanes that a warp's rows leave over count on past the
// threads of its last.
struct Seat {
  int threads, thread, line;
  int lane;  // among those that its row has in this warp

  __device__ __forceinline__ explicit Seat(int threads) : threads(threads) {
    const unsigned side_by_side = blockDim.x / threads, beside = min(threadIdx.x / threads, side_by_side - 1);
    thread = threadIdx.x - beside * threads;
    line = threadIdx.y * side_by_side + beside;
    lane = pinned(min(thread, thread_in_block() % kWarpSize));
  }

  __device__ __forceinline__ bool is_idle() const { return thread >= threads; }
};

// Reduces a float or a float2, for which zero must be neutral. Every thread makes one, awaits it, and calls it equally
// often. In a cluster each warp posts its value to every block, where a barrier counts the bytes that have come. A
// block thus outlives every post to it.
class RowReducer {
 public:
  // For `in_cluster` alone.
  __device__ __forceinline__ RowReducer() {
#if APEX_HAS_CLUSTERS
    if (gridDim.x == 1) return;
    if (threadIdx.x < 2) {
      const uint32_t barrier = shared_address(&inbox(threadIdx.x).barrier);
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster;\n\tbarrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  __device__ __forceinline__ explicit RowReducer(Seat seat) : RowReducer() {
    threads_ = seat.threads;
    lane_ = seat.lane;
    const unsigned posts_of_row = blockDim.x / (blockDim.x % kWarpSize == 0 ? kWarpSize : kQuad);
    posts_ = pinned(shared_address(inbox(0).posts + threadIdx.y * posts_of_row));
  }

  __device__ __forceinline__ void await() const {
#if APEX_HAS_CLUSTERS
    if (gridDim.x > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  template <class Value, class Combine>
  __device__ __forceinline__ Value operator()(Value value, Combine combine) {
    if (threads_ < kWarpSize) return in_warp(value, combine);
    if (gridDim.x > 1) return in_cluster(value, combine);
    ++turn_;
    float2* const posts = static_cast<float2*>(__cvta_shared_to_generic(posts_ + turn_ % 2 * uint32_t{sizeof(Inbox)}));
    if (blockDim.x % kWarpSize == 0) return in_warps(posts, value, combine);
    *reinterpret_cast<Value*>(posts + threadIdx.x / kQuad) = warp_reduce(value, combine, kQuad);
    __syncthreads();
    return gather<Value>(posts, blockDim.x / kQuad, kQuad, combine);
  }

  // Only for a cluster of two blocks or more.
  template <class Value, class Combine>
  __device__ __forceinline__ Value in_cluster(Value value, Combine combine) {
#if APEX_HAS_CLUSTERS
    ++turn_;
    value = warp_reduce(value, combine);
    float2 post = {};
    memcpy(&post, &value, sizeof value);
    const int posts = blockDim.x / kWarpSize * gridDim.x;
    value = gather<Value>(exchange(post, posts), posts, kWarpSize, combine);
#endif
    return value;
  }

 private:
  struct Inbox {
    uint64_t barrier;
    float2 posts[kMaxPosts];
  };

  // Two suffice: a warp posts for a turn only when every warp has posted for the last, and so has read the one before.
  static __device__ __forceinline__ Inbox& inbox(unsigned turn) {
    __shared__ Inbox inboxes[2];
    return inboxes[turn % 2];
  }

  template <class Value, class Shuffle>
  static __device__ __forceinline__ Value shuffled(Value value, Shuffle shuffle) {
    if constexpr (std::is_same_v<Value, float2>) {
      return {shuffle(value.x), shuffle(value.y)};
    } else {
      return shuffle(value);
    }
  }

  // For rows of at most half a warp. All take the same rounds, so there is no branch.
  template <class Value, class Combine>
  __device__ __forceinline__ Value in_warp(Value value, Combine combine) const {
    APEX_UNROLL
    for (int distance = 1; distance < kWarpSize / 2; distance *= 2) {
      const Value other = shuffled(value, [&](float part) { return __shfl_down_sync(kAllLanes, part, distance); });
      if (lane_ + distance < threads_) value = combine(value, other);
    }
    return shuffled(value, [&](float part) { return __shfl_sync(kAllLanes, part, threadIdx.x - lane_); });
  }

  // For rows of whole warps. Each row has a barrier of its own, so that one may load while another computes.
  template <class Value, class Combine>
  __device__ __forceinline__ Value in_warps(float2* posts, Value value, Combine combine) const {
    Value* const mine = reinterpret_cast<Value*>(posts + threadIdx.x / kWarpSize);
    value = warp_reduce(value, combine);
    if (blockDim.x == kWarpSize) return value;
    if (lane_ == 0) *mine = value;
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
    const unsigned warp = static_cast<unsigned>(lane_) % kMaxRowWarps;
    value = warp < blockDim.x / kWarpSize ? *reinterpret_cast<const Value*>(posts + warp) : Value{};
    return warp_reduce(value, combine, kMaxRowWarps);
  }

  template <class Value, class Combine>
  static __device__ __forceinline__ Value gather(const float2* posts, int count, unsigned lanes, Combine combine) {
    Value value = {};
#pragma unroll 1
    for (int i = threadIdx.x % lanes; i < count; i += lanes)
      value = combine(value, *reinterpret_cast<const Value*>(posts + i));
    return warp_reduce(value, combine, lanes);
  }

#if APEX_HAS_CLUSTERS
  __device__ __forceinline__ const float2* exchange(float2 post, int posts) const {
    Inbox& box = inbox(turn_);
    const uint32_t barrier = shared_address(&box.barrier), lane = threadIdx.x % kWarpSize;
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(posts * 8) : "memory");
    }
    if (lane < gridDim.x) {
      const auto in_block = [&](uint32_t address) {
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(lane));
        return address;
      };
      const uint32_t target = shared_address(box.posts + (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize);
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
                   :
                   : "r"(in_block(target)), "f"(post.x), "f"(post.y), "r"(in_block(barrier))
                   : "memory");
    }
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{\n\t.reg .pred p;\n\tmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n\tselp.u32 %0, 1, 0, p;\n\t}"
          : "=r"(done)
          : "r"(barrier), "r"(turn_ / 2 % 2)
          : "memory");
    }
    return box.posts;
  }
#endif

  unsigned turn_ = ~0u;
  int threads_ = 0, lane_ = 0;  // of the seat
  uint32_t posts_ = 0;          // the address of the row's posts in the first inbox
};

}  // namespace apex::norm
