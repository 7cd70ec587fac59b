#undef NDEBUG  // the assert checks a caller's targets
#include <assert.h>

#include <algorithm>

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "cuda/single.cuh"
#include "cuda/status.cuh"
#include "focal_loss/focal_loss.h"
#include "focal_loss/term.cuh"

namespace apex::focal_loss {
namespace {

using namespace cuda;

constexpr int kThreads = 128;
constexpr int kBlocksPerMultiprocessor = 6;  // leaves a thread 80 registers
constexpr int kInFlight = 4;
constexpr int kTile = kThreads * kInFlight;  // accesses
constexpr int kLeastTiles = 2;               // for a block, over which to spread the division that finds its row
constexpr int kTotalThreads = 1024;
constexpr int64_t kBackground = -1;  // the target of nearly every row, which gets a shorter path

// A run of the logits, which are read as one flat array so that any number of classes keeps the accesses aligned.
// An access is no wider than a row, so it touches two rows at most.
struct Span {
  int64_t first_element, accesses, accesses_per_block;
  int blocks;
};

template <int kSize>
__device__ __forceinline__ unsigned bits_below(int count) {
  return ~(~0u << min(max(count, 0), kSize));
}

// Bit i speaks of an access's element i.
struct Marks {
  unsigned counted, targets;
};

// For the row whose class 0 lies `start` elements after the start of the access.
template <int kSize>
__device__ __forceinline__ void mark_row(const Problem& problem, int64_t target, int start, Marks& marks,
                                         bool& has_bad_target) {
  if (target != kDroppedRow)
    marks.counted |= bits_below<kSize>(start + problem.real_classes) & ~bits_below<kSize>(start);
  if (target < 0) return;
  has_bad_target |= target >= problem.classes;
  const unsigned element = start + static_cast<unsigned>(target);
  if (element < kSize) marks.targets |= 1u << element;
}

// Calls `visit(offset, logits, marks)` for each of this thread's accesses.
template <class T, class Access, class Visit>
__device__ __forceinline__ void walk(const Problem& problem, const Span& span, Visit visit) {
  constexpr int kSize = Access::kSize, kStep = kThreads * kSize;
  const int64_t first = blockIdx.x * span.accesses_per_block;
  const int classes = problem.classes, row_step = kStep / classes, column_step = kStep % classes;
  int left = static_cast<int>(min(span.accesses_per_block, span.accesses - first)) - static_cast<int>(threadIdx.x);
  int64_t offset = span.first_element + (first + threadIdx.x) * kSize;
  const int64_t first_row = offset / classes;
  const int64_t* row_target = problem.targets + first_row;
  int column = static_cast<int>(offset - first_row * classes);
  bool has_bad_target = false;

  for (; left > 0; left -= kTile, offset += kInFlight * kStep) {
    Access loaded[kInFlight];
    int64_t targets[kInFlight], next_targets[kInFlight];
    int columns[kInFlight];
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      const bool exists = k * kThreads < left;
      columns[k] = column;
      if (exists) loaded[k] = Access::load(static_cast<const T*>(problem.logits) + offset + k * kStep);
      if (exists) targets[k] = row_target[0];
      if (exists && column > classes - kSize) next_targets[k] = row_target[1];
      column += column_step;
      row_target += row_step + (column >= classes);
      if (column >= classes) column -= classes;
    }
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (k * kThreads >= left) break;
      const bool straddles = columns[k] > classes - kSize;
      Marks marks = {bits_below<kSize>(problem.real_classes - columns[k]), 0};
      if (targets[k] != kBackground || straddles) {
        marks = {};
        mark_row<kSize>(problem, targets[k], -columns[k], marks, has_bad_target);
        if (straddles) mark_row<kSize>(problem, next_targets[k], classes - columns[k], marks, has_bad_target);
      }
      float logits[kSize];
      loaded[k].unpack(logits);
      visit(offset + k * kStep, logits, marks);
    }
  }
  assert(!has_bad_target && "focal_loss: a target is not below the number of classes");
}

__device__ __forceinline__ bool is_lowest_bit(unsigned bits, int i) { return (bits & (0u - bits)) == 1u << i; }

// Targets are rare, so the kernels treat every element as another class's, and then come back for the targets.
template <int kSize>
__device__ __forceinline__ float at_lowest_bit(unsigned bits, const float (&values)[kSize]) {
  float value = values[0];
  APEX_UNROLL
  for (int i = 1; i < kSize; ++i) value = is_lowest_bit(bits, i) ? values[i] : value;
  return value;
}

template <class T, class Access>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    forward_kernel(const Problem problem, const Span span, float* partials) {
  constexpr int kSize = Access::kSize;
  const float label = 0.5f * problem.smoothing;
  float of_targets = 0.0f, of_others = 0.0f;
  walk<T, Access>(problem, span, [&](int64_t, float (&logits)[kSize], Marks marks) {
    const unsigned others = marks.counted & ~marks.targets;
    float sum = 0.0f;
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const Term<T> term(logits[i], problem.gamma, label);
      if (others >> i & 1) sum += term.in_bits();
    }
    of_others += sum;
    for (unsigned targets = marks.counted & marks.targets; targets; targets &= targets - 1) {
      of_targets += Term<T>(-at_lowest_bit(targets, logits), problem.gamma, label).in_bits();
    }
  });
  const float sum = block_sum(problem.alpha * of_targets + (1.0f - problem.alpha) * of_others);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

__global__ void total_kernel(const float* partials, int count, const float* positives, float* loss) {
  float sum = 0.0f;
  for (int i = threadIdx.x; i < count; i += kTotalThreads) sum += partials[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *loss = sum * kLn2 / *positives;
}

template <class T, class Access>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    backward_kernel(const Problem problem, const Span span, const float* grad_loss, T* grad_logits) {
  constexpr int kSize = Access::kSize;
  const float label = 0.5f * problem.smoothing, scale = *grad_loss / *problem.positives;
  const float target_scale = -problem.alpha * scale, other_scale = (1.0f - problem.alpha) * scale;
  walk<T, Access>(problem, span, [&](int64_t offset, float (&logits)[kSize], Marks marks) {
    float grads[kSize];
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const float grad = other_scale * Term<T>(logits[i], problem.gamma, label).slope();
      grads[i] = marks.counted >> i & 1 ? grad : 0.0f;
    }
    for (unsigned targets = marks.counted & marks.targets; targets; targets &= targets - 1) {
      const float grad = target_scale * Term<T>(-at_lowest_bit(targets, logits), problem.gamma, label).slope();
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) grads[i] = is_lowest_bit(targets, i) ? grad : grads[i];
    }
    Access::of(grads).store(grad_logits + offset);
  });
}

Span span_of(int64_t first_element, int64_t accesses, int most_blocks) {
  const int64_t per_block = kTile * std::max<int64_t>(kLeastTiles, ceil_div(ceil_div(accesses, kTile), most_blocks));
  return {first_element, accesses, per_block, static_cast<int>(ceil_div(accesses, per_block))};
}

// The whole packs, and then the single elements that are left: all of them, where packs cannot serve.
struct Spans {
  Span packs, singles;
};

Spans spans_of(const Problem& problem, bool aligned, int most_blocks) {
  const int pack_size = kPackBytes / size_of(problem.dtype);
  const int64_t elements = problem.rows * problem.classes;
  const int64_t packs = aligned && problem.classes >= pack_size ? elements / pack_size : 0;
  return {span_of(0, packs, most_blocks), span_of(packs * pack_size, elements - packs * pack_size, most_blocks)};
}

}  // namespace

Status forward(const Problem& problem, float* partials, float* loss, Stream stream) {
  // Beside packs, the singles take one block.
  const Spans spans = spans_of(problem, is_pack_aligned(problem.logits), kPartials - 1);
  const Span packs = spans.packs, singles = spans.singles;
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (packs.blocks) forward_kernel<T, Pack<T>><<<packs.blocks, kThreads, 0, cuda_stream>>>(problem, packs, partials);
    if (singles.blocks) {
      forward_kernel<T, Single<T>>
          <<<singles.blocks, kThreads, 0, cuda_stream>>>(problem, singles, partials + packs.blocks);
    }
  });
  total_kernel<<<1, kTotalThreads, 0, cuda_stream>>>(partials, packs.blocks + singles.blocks, problem.positives, loss);
  return last_launch();
}

Status backward(const Problem& problem, const float* grad_loss, void* grad_logits, Stream stream) {
  const Spans spans = spans_of(problem, is_pack_aligned(problem.logits) && is_pack_aligned(grad_logits), INT32_MAX);
  const Span packs = spans.packs, singles = spans.singles;
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    T* grads = static_cast<T*>(grad_logits);
    if (packs.blocks) {
      backward_kernel<T, Pack<T>><<<packs.blocks, kThreads, 0, cuda_stream>>>(problem, packs, grad_loss, grads);
    }
    if (singles.blocks) {
      backward_kernel<T, Single<T>><<<singles.blocks, kThreads, 0, cuda_stream>>>(problem, singles, grad_loss, grads);
    }
  });
  return last_launch();
}

}  // namespace apex::focal_loss
