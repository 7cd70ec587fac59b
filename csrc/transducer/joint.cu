#include "cuda/single.cuh"
#include "cuda/status.cuh"
#include "transducer/layout.cuh"

namespace apex::transducer {
namespace {

using namespace cuda;

// Dropout's mask for one access, a byte for each element.
template <int kSize>
struct Kept {
  uint64_t bytes;

  static __device__ __forceinline__ Kept load(const uint8_t* keep, int64_t offset) {
    if (!keep) return {~uint64_t{0}};
    if constexpr (kSize == 8) {
      return {*reinterpret_cast<const uint64_t*>(keep + offset)};
    } else if constexpr (kSize == 4) {
      return {*reinterpret_cast<const uint32_t*>(keep + offset)};
    } else {
      return {keep[offset]};
    }
  }

  __device__ __forceinline__ bool operator[](int i) const { return (bytes >> 8 * i & 0xff) != 0; }
};

template <class T, class Access>
__global__ void __launch_bounds__(kRowThreads, 4) forward_kernel(const Joint joint, T* __restrict__ output) {
  constexpr int kSize = Access::kSize;
  const Layout& layout = joint.layout;
  const int64_t row = row_of_thread();
  if (row >= layout.rows) return;
  const Cell cell = cell_of(layout, row);
  const T* f = static_cast<const T*>(joint.f) + (cell.sample * layout.max_frames + cell.t) * joint.width;
  const T* g = static_cast<const T*>(joint.g) + (cell.sample * layout.max_positions + cell.u) * joint.width;

  for (int64_t column = threadIdx.x * kSize; column < joint.width; column += blockDim.x * kSize) {
    const int64_t offset = row * joint.width + column;
    float values[kSize], addends[kSize];
    if (cell.exists) {
      Access::load(f + column).unpack(values);
      Access::load(g + column).unpack(addends);
      const auto kept = Kept<kSize>::load(joint.keep, offset);
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const float sum = values[i] + addends[i];
        values[i] = !kept[i] || (joint.relu && sum <= 0.0f) ? 0.0f : sum * joint.scale;
      }
    } else {
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) values[i] = -1.0f;
    }
    Access::of(values).store(output + offset);
  }
}

// The cells that one row of f or of g was added to: a line through its sample's lattice.
template <class T>
struct Line {
  int64_t first_row, row_step, cells;
  const T* own;     // that row
  const T* others;  // the other operand's rows, one for each cell
  T* grad;

  // A sample has max_frames lines for f, then max_positions for g.
  __device__ Line(const Joint& joint, int64_t line, T* grad_f, T* grad_g) {
    const Layout& layout = joint.layout;
    const int64_t per_sample = layout.max_frames + layout.max_positions;
    const int64_t sample = line / per_sample, t = line - sample * per_sample, u = t - layout.max_frames;
    const int64_t frames = layout.frames[sample], positions = layout.positions[sample];
    const int64_t f_start = sample * layout.max_frames * joint.width;
    const int64_t g_start = sample * layout.max_positions * joint.width;
    const T *f = static_cast<const T*>(joint.f) + f_start, *g = static_cast<const T*>(joint.g) + g_start;
    const SampleRows rows = rows_of(layout, sample);
    if (u < 0) {
      first_row = rows.start + t * rows.stride;
      row_step = 1;
      cells = t < frames ? positions : 0;
      own = f + t * joint.width;
      others = g;
      grad = grad_f + f_start + t * joint.width;
    } else {
      first_row = rows.start + u;
      row_step = rows.stride;
      cells = u < positions ? frames : 0;
      own = g + u * joint.width;
      others = f;
      grad = grad_g + g_start + u * joint.width;
    }
  }
};

// A thread sums one access's worth of columns along one line. ReLU's mask is recomputed from f and g.
template <class T, class Access>
__global__ void __launch_bounds__(kRowThreads, 4)
    backward_kernel(const Joint joint, int64_t lines, const T* grad_output, T* grad_f, T* grad_g) {
  constexpr int kSize = Access::kSize;
  const int64_t element = (int64_t{blockIdx.x} * kRowThreads + threadIdx.x) * kSize;
  const int64_t index = element / joint.width, column = element - index * joint.width;
  if (index >= lines) return;
  const Line<T> line(joint, index, grad_f, grad_g);

  float own[kSize], sums[kSize] = {};
  Access::load(line.own + column).unpack(own);
  for (int64_t first = 0; first < line.cells; first += kInFlight) {
    Access loaded_grads[kInFlight], loaded_others[kInFlight] = {};
    Kept<kSize> kept[kInFlight];
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      const int64_t cell = min(first + k, line.cells - 1);
      const int64_t offset = (line.first_row + cell * line.row_step) * joint.width + column;
      loaded_grads[k] = Access::load(grad_output + offset);
      kept[k] = Kept<kSize>::load(joint.keep, offset);
      if (joint.relu) loaded_others[k] = Access::load(line.others + cell * joint.width + column);
    }
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      const bool exists = first + k < line.cells;
      float grads[kSize], others[kSize];
      loaded_grads[k].unpack(grads);
      loaded_others[k].unpack(others);
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (exists && kept[k][i] && !(joint.relu && own[i] + others[i] <= 0.0f)) sums[i] += grads[i];
      }
    }
  }
  APEX_UNROLL
  for (int i = 0; i < kSize; ++i) sums[i] *= joint.scale;
  Access::of(sums).store(line.grad + column);
}

RowPlan plan_for(const Joint& joint, bool others_aligned) {
  const bool aligned = is_pack_aligned(joint.f) && is_pack_aligned(joint.g) && is_pack_aligned(joint.keep);
  return {joint.layout.rows, joint.width, joint.dtype, aligned && others_aligned};
}

}  // namespace

Status joint_forward(const Joint& joint, void* output, Stream stream) {
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  check_layout(joint.layout, 0, cuda_stream);
  if (joint.layout.rows == 0 || joint.width == 0) return last_launch();
  const RowPlan plan = plan_for(joint, is_pack_aligned(output));
  dispatch(joint.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = plan.packed ? forward_kernel<T, Pack<T>> : forward_kernel<T, Single<T>>;
    kernel<<<plan.blocks, plan.threads, 0, cuda_stream>>>(joint, static_cast<T*>(output));
  });
  return last_launch();
}

Status joint_backward(const Joint& joint, const void* grad_output, void* grad_f, void* grad_g, Stream stream) {
  const RowPlan plan =
      plan_for(joint, is_pack_aligned(grad_output) && is_pack_aligned(grad_f) && is_pack_aligned(grad_g));
  const int64_t lines = joint.layout.batch * (joint.layout.max_frames + joint.layout.max_positions);
  const auto blocks = static_cast<unsigned>(ceil_div(lines * plan.accesses_per_row, kRowThreads));
  if (blocks == 0) return {};
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  check_layout(joint.layout, 0, cuda_stream);
  dispatch(joint.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = plan.packed ? backward_kernel<T, Pack<T>> : backward_kernel<T, Single<T>>;
    kernel<<<blocks, kRowThreads, 0, cuda_stream>>>(joint, lines, static_cast<const T*>(grad_output),
                                                    static_cast<T*>(grad_f), static_cast<T*>(grad_g));
  });
  return last_launch();
}

}  // namespace apex::transducer
