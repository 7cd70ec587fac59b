// Clusters of blocks and asynchronous copies, from Hopper on. The hardware starts a cluster's blocks together or not
// at all, so they can wait for each other.
#pragma once

#include <string.h>

#include <atomic>

#include "cuda/chain.cuh"
#include "cuda/pack.cuh"
#include "cuda/shared.cuh"

namespace apex::group_norm {

using cuda::shared_address;

constexpr int kMostClusterBlocks = 16;

// For `start_copy`: whether the line should be the first to leave L2.
__device__ __forceinline__ uint64_t eviction_policy(bool first) {
  uint64_t policy;
  if (first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Starts to copy a pack from global to shared memory. L2 fetches its whole line, for the clusters that share it.
__device__ __forceinline__ void start_copy(uint32_t target, const void* source, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "l"(policy)
               : "memory");
}

// Ends a batch of the thread's copies, which may be empty.
__device__ __forceinline__ void end_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kLatest>
__device__ __forceinline__ void await_batches_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}

// Counts the bytes that the cluster's blocks send to this one. It lives in shared memory, and serves once. A barrier
// over the cluster would do, but its fence waits for the multiprocessor's writes to global memory.
struct alignas(16) Mailbox {
  uint64_t barrier;

  // Every thread of the cluster calls `open`, and later `await_all_open`, before any sends.
  __device__ __forceinline__ void open(uint32_t expected_bytes) {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n\t"
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n\t"
          "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(this)),
          "r"(expected_bytes)
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  static __device__ __forceinline__ void await_all_open() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  // Writes to this place in the shared memory of block `rank`, which cannot leave before its `await_mail`.
  template <class Value>
  __device__ __forceinline__ void send(int rank, Value* place, const Value& value) {
    uint32_t words[sizeof(Value) / sizeof(uint32_t)], address = address_in(rank, place);
    memcpy(words, &value, sizeof value);
    APEX_UNROLL
    for (const uint32_t word : words) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(address),
                   "r"(word), "r"(address_in(rank, this))
                   : "memory");
      address += sizeof word;
    }
  }

  __device__ __forceinline__ void await_mail() {
    uint32_t complete;
    do {
      asm volatile(
          "{\n\t.reg .pred complete;\n\t"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 complete, [%1], 0;\n\t"
          "selp.u32 %0, 1, 0, complete;\n\t}"
          : "=r"(complete)
          : "r"(shared_address(this))
          : "memory");
    } while (!complete);
  }

 private:
  static __device__ __forceinline__ uint32_t address_in(int rank, const void* place) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(place)), "r"(rank));
    return address;
  }
};

// The most blocks in a cluster of this kernel on the current device, whatever their threads and shared memory; 0 if
// there are no clusters. The first call for a device also lifts the kernel's default limits.
template <auto kKernel, int kMostThreads>
int most_cluster_blocks() {
  constexpr int kDevices = 64;
  static std::atomic<int> known[kDevices];  // one more than the answer
  int device = 0;
  cudaGetDevice(&device);
  if (const int answer = device < kDevices ? known[device].load() : 0) return answer - 1;
  int blocks = 0;
  cudaFuncAttributes compiled = {};
  cudaFuncGetAttributes(&compiled, kKernel);
  if (compiled.ptxVersion >= 90 && cuda::device_attribute(cudaDevAttrClusterLaunch)) {
    const int bytes = cuda::device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    const cudaLaunchConfig_t largest = {
        dim3(kMostClusterBlocks), dim3(kMostThreads), static_cast<size_t>(bytes), nullptr, nullptr, 0};
    // A card may refuse clusters past the portable size, and a share of one may have no room for any.
    if (cudaFuncSetAttribute(kKernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) != cudaSuccess) {
      cudaGetLastError();
    }
    if (cudaOccupancyMaxPotentialClusterSize(&blocks, kKernel, &largest) != cudaSuccess) cudaGetLastError();
    if (blocks > kMostClusterBlocks) blocks = kMostClusterBlocks;
  }
  if (device < kDevices) known[device] = blocks + 1;
  return blocks;
}

// As `launch_chained`, for `clusters` clusters of `blocks` blocks.
template <class... Parameters, class... Arguments>
void launch_clusters(void (*kernel)(Parameters...), unsigned clusters, unsigned blocks, unsigned threads,
                     size_t shared_bytes, Stream stream, const Arguments&... arguments) {
  cudaLaunchAttribute attributes[3] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = cuda::can_chain();
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {blocks, 1, 1};
  attributes[2].id = cudaLaunchAttributeClusterSchedulingPolicyPreference;
  attributes[2].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicyLoadBalancing;
  const cudaLaunchConfig_t config = {dim3(clusters * blocks),           dim3(threads), shared_bytes,
                                     static_cast<cudaStream_t>(stream), attributes,    blocks > 1 ? 3u : 1u};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace apex::group_norm
