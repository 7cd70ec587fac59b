#undef NDEBUG  // the asserts check a caller's lengths
#include <assert.h>

#include "transducer/layout.cuh"

namespace apex::transducer {
namespace {

constexpr int kThreads = 128;

__global__ void check_kernel(const Layout layout, int least_length) {
  for (int64_t sample = threadIdx.x; sample < layout.batch; sample += kThreads) {
    const int64_t frames = layout.frames[sample], positions = layout.positions[sample];
    assert(frames >= least_length && frames <= layout.max_frames && "transducer: f_len is out of range");
    assert(positions >= least_length && positions <= layout.max_positions &&
           "transducer: g_len or y_len is out of range");
    if (!layout.ends) continue;
    const int64_t end = layout.ends[sample];
    assert(end >= 0 && end <= layout.rows && "transducer: batch_offset lies outside the packed rows");
    assert(end - frames * positions == rows_of(layout, sample).start &&
           "transducer: batch_offset is not the cumulative sum of the samples' cells");
  }
}

}  // namespace

void check_layout(const Layout& layout, int least_length, cudaStream_t stream) {
  check_kernel<<<1, kThreads, 0, stream>>>(layout, least_length);
}

}  // namespace apex::transducer
