#undef NDEBUG  // the assert checks a caller's labels
#include <assert.h>
#include <float.h>

#include <algorithm>

#include "cuda/exponential.cuh"
#include "cuda/reduce.cuh"
#include "cuda/single.cuh"
#include "cuda/status.cuh"
#include "transducer/layout.cuh"

namespace apex::transducer {
namespace {

using namespace cuda;

constexpr int kMaxStrip = 512;  // positions that a block sweeps at once
constexpr int kStepsAhead = 8;  // whose scores are loaded together, so that a step does not wait for memory

__device__ __forceinline__ int64_t index_of(const Layout& layout, int64_t sample, int64_t t, int64_t u) {
  return (sample * layout.max_frames + t) * layout.max_positions + u;
}

__device__ __forceinline__ bool can_emit(const Layout& layout, const Cell& cell) {
  return cell.u + 1 < layout.positions[cell.sample];
}

__device__ __forceinline__ int64_t label_of(const Loss& loss, const Cell& cell) {
  return loss.labels[cell.sample * (loss.layout.max_positions - 1) + cell.u];
}

// Calls `visit(column, logits)` for each of this lane's accesses to a row.
template <class T, class Access, class Visit>
__device__ __forceinline__ void walk_row(const T* row, int64_t classes, Visit visit) {
  const int step = blockDim.x * Access::kSize;
  for (int64_t first = threadIdx.x * Access::kSize; first < classes; first += kInFlight * step) {
    Access loaded[kInFlight] = {};
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * step < classes) loaded[k] = Access::load(row + first + k * step);
    }
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * step >= classes) break;
      float logits[Access::kSize];
      loaded[k].unpack(logits);
      visit(first + k * step, logits);
    }
  }
}

template <class T, class Access>
__global__ void __launch_bounds__(kRowThreads, 4) score_kernel(const Loss loss) {
  constexpr int kSize = Access::kSize;
  const int64_t row = row_of_thread();
  const Cell cell = row < loss.layout.rows ? cell_of(loss.layout, row) : Cell{};

  float maximum = -FLT_MAX, sum = 0.0f;  // finite, so that a logit of -inf gives exp(-inf) and not NaN
  float blank = 0.0f, emit = -INFINITY;
  if (cell.exists) {
    const T* logits = static_cast<const T*>(loss.logits) + row * loss.classes;
    const bool emits = can_emit(loss.layout, cell);
    const int64_t label = emits ? label_of(loss, cell) : 0;
    walk_row<T, Access>(logits, loss.classes, [&](int64_t, float (&values)[kSize]) {
      float higher = maximum;
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) higher = fmaxf(higher, values[i]);
      sum *= exp_for<T>(maximum - higher);
      maximum = higher;
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) sum += exp_for<T>(values[i] - maximum);
    });
    assert(label >= 0 && label < loss.classes && "transducer: a label is not a class");
    blank = widen(logits[loss.blank]);
    if (emits) emit = widen(logits[label]);
  }

  const float highest = warp_reduce(maximum, Max{}, blockDim.x);
  sum = warp_reduce(sum * exp_for<T>(maximum - highest), Sum{}, blockDim.x);
  if (!cell.exists || threadIdx.x != 0) return;
  const float log_sum = logf(sum);
  loss.scores[index_of(loss.layout, cell.sample, cell.t, cell.u)] = {highest, log_sum, blank - highest - log_sum,
                                                                     emit - highest - log_sum};
}

__device__ __forceinline__ float log_add_exp(float a, float b) {
  const float higher = a > b ? a : b, lower = a > b ? b : a;  // unlike fmaxf, these keep a NaN
  return lower == -INFINITY ? higher : higher + log1pf(expf(lower - higher));
}

// α and β as one recursion, over cells (i, j) counted from the corner where each starts:
//   value(i, j) = logaddexp(value(i − 1, j) + down(i, j), value(i, j − 1) + across(i, j)),   value(−1, 0) = 0
struct Sweep {
  bool is_beta;
  int64_t frames, positions, stride;
  const CellScores* scores;
  float* values;

  __device__ Sweep(const Loss& loss, int64_t sample, bool is_beta)
      : is_beta(is_beta),
        frames(loss.layout.frames[sample]),
        positions(loss.layout.positions[sample]),
        stride(loss.layout.max_positions),
        scores(loss.scores + index_of(loss.layout, sample, 0, 0)),
        values((is_beta ? loss.beta : loss.alpha) + index_of(loss.layout, sample, 0, 0)) {}

  __device__ bool has(int64_t i, int64_t j) const { return i >= 0 && i < frames && j < positions; }

  __device__ int64_t at(int64_t i, int64_t j) const {
    return is_beta ? (frames - 1 - i) * stride + (positions - 1 - j) : i * stride + j;
  }

  __device__ float down(int64_t i, int64_t j) const {
    return is_beta || i > 0 ? scores[at(i, j) - (is_beta ? 0 : stride)].blank : 0.0f;
  }

  __device__ float across(int64_t i, int64_t j) const { return j > 0 ? scores[at(i, j) - !is_beta].emit : 0.0f; }
};

// A block sweeps one sample's α or β. Each thread goes down one column, a step behind its left neighbour, which hands
// its values over in shared memory. A wider lattice is swept in strips, each starting from the last one's edge.
__global__ void __launch_bounds__(kMaxStrip, 1) sweep_kernel(const Loss loss, const AnyArray losses) {
  __shared__ float handed[2][kMaxStrip];
  const Sweep sweep(loss, blockIdx.x, blockIdx.y == 1);
  const int lane = threadIdx.x;

  for (int64_t strip = 0; strip < sweep.positions; strip += blockDim.x) {
    const int64_t j = strip + lane, steps = sweep.frames + min(int64_t{blockDim.x}, sweep.positions - strip) - 1;
    float value = j == 0 ? 0.0f : -INFINITY;
    for (int64_t first_step = 0; first_step < steps; first_step += kStepsAhead) {
      float down[kStepsAhead], across[kStepsAhead], edge[kStepsAhead];
      APEX_UNROLL
      for (int k = 0; k < kStepsAhead; ++k) {
        const int64_t i = first_step + k - lane;
        const bool exists = sweep.has(i, j);
        down[k] = exists ? sweep.down(i, j) : 0.0f;
        across[k] = exists ? sweep.across(i, j) : 0.0f;
        edge[k] = exists && lane == 0 && j > 0 ? sweep.values[sweep.at(i, j - 1)] : -INFINITY;
      }
      APEX_UNROLL
      for (int k = 0; k < kStepsAhead; ++k) {
        static_assert(kStepsAhead % 2 == 0, "the two buffers alternate across rounds too");
        const int64_t i = first_step + k - lane;
        if (sweep.has(i, j)) {
          const float left = lane == 0 ? edge[k] : handed[(k + 1) % 2][lane - 1];
          value = log_add_exp(value + down[k], left + across[k]);
          handed[k % 2][lane] = value;
          sweep.values[sweep.at(i, j)] = value;
        }
        __syncthreads();
      }
    }
    if (sweep.is_beta && j == sweep.positions - 1) losses.set(blockIdx.x, -value);
  }
}

// dx = dloss·((blanks + emits)·softmax(x) − blanks·[class = blank] − emits·[class = label]), where `blanks` and
// `emits` are the shares of all alignments' probability that leave the cell in each way.
template <class T, class Access>
__global__ void __launch_bounds__(kRowThreads, 4)
    gradient_kernel(const Loss loss, const AnyArray grad_losses, T* grad_logits) {
  constexpr int kSize = Access::kSize;
  const Layout& layout = loss.layout;
  const int64_t row = row_of_thread();
  if (row >= layout.rows) return;
  T* grads = grad_logits + row * loss.classes;
  const Cell cell = cell_of(layout, row);
  if (!cell.exists) {
    for (int64_t column = threadIdx.x * kSize; column < loss.classes; column += blockDim.x * kSize) {
      Access{}.store(grads + column);
    }
    return;
  }

  const int64_t index = index_of(layout, cell.sample, cell.t, cell.u);
  const bool has_next_frame = cell.t + 1 < layout.frames[cell.sample], has_label = can_emit(layout, cell);
  const int64_t label = has_label ? label_of(loss, cell) : -1;
  const CellScores scores = loss.scores[index];
  const float before = loss.alpha[index] - loss.beta[index_of(layout, cell.sample, 0, 0)];
  const float after_blank = has_next_frame ? loss.beta[index + layout.max_positions] : has_label ? -INFINITY : 0.0f;
  const float after_emit = has_label ? loss.beta[index + 1] : -INFINITY;
  const float grad_loss = grad_losses.get(cell.sample);
  const float blanks = grad_loss * expf(before + after_blank + scores.blank);
  const float emits = grad_loss * expf(before + after_emit + scores.emit);

  const T* logits = static_cast<const T*>(loss.logits) + row * loss.classes;
  walk_row<T, Access>(logits, loss.classes, [&](int64_t column, float (&values)[kSize]) {
    const auto element_of = [&](int64_t id) {
      return id >= column && id < column + kSize ? static_cast<int>(id - column) : -1;
    };
    const int blank_element = element_of(loss.blank), label_element = element_of(label);
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) {
      values[i] = (blanks + emits) * exp_for<T>(values[i] - scores.maximum - scores.log_sum);
      if (i == blank_element) values[i] -= blanks;
      if (i == label_element) values[i] -= emits;
    }
    Access::of(values).store(grads + column);
  });
}

}  // namespace

Status loss_forward(const Loss& loss, AnyArray losses, Stream stream) {
  if (loss.layout.batch == 0) return {};
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  check_layout(loss.layout, 1, cuda_stream);
  if (loss.layout.rows == 0) return last_launch();  // which that check refuses
  const RowPlan plan(loss.layout.rows, loss.classes, loss.dtype, is_pack_aligned(loss.logits));
  dispatch(loss.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = plan.packed ? score_kernel<T, Pack<T>> : score_kernel<T, Single<T>>;
    kernel<<<plan.blocks, plan.threads, 0, cuda_stream>>>(loss);
  });
  const int64_t strip = std::min<int64_t>(ceil_div(loss.layout.max_positions, kWarpSize) * kWarpSize, kMaxStrip);
  const dim3 sweeps(static_cast<unsigned>(loss.layout.batch), 2);
  sweep_kernel<<<sweeps, static_cast<unsigned>(strip), 0, cuda_stream>>>(loss, losses);
  return last_launch();
}

Status loss_backward(const Loss& loss, AnyArray grad_losses, void* grad_logits, Stream stream) {
  if (loss.layout.rows == 0) return {};
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  check_layout(loss.layout, 1, cuda_stream);
  const RowPlan plan(loss.layout.rows, loss.classes, loss.dtype,
                     is_pack_aligned(loss.logits) && is_pack_aligned(grad_logits));
  dispatch(loss.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = plan.packed ? gradient_kernel<T, Pack<T>> : gradient_kernel<T, Single<T>>;
    kernel<<<plan.blocks, plan.threads, 0, cuda_stream>>>(loss, grad_losses, static_cast<T*>(grad_logits));
  });
  return last_launch();
}

}  // namespace apex::transducer
