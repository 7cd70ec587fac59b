#undef NDEBUG  // the asserts check a caller's indices
#include <assert.h>

#include "cuda/pack.cuh"
#include "cuda/single.cuh"
#include "cuda/status.cuh"
#include "index_mul/index_mul.h"

namespace apex::index_mul {
namespace {

using namespace cuda;

constexpr int kThreads = 128;
constexpr int kInFlight = 4;

__device__ __forceinline__ bool is_within(int64_t index, int64_t count) { return index >= 0 && index < count; }

// Threads are dealt to the accesses of an array [items, width] in order.
struct Place {
  int64_t item, column;

  __device__ Place(int64_t width, int access_size) {
    const int64_t element = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * access_size;
    item = element / width;
    column = element - item * width;
  }
};

// An item is kInFlight rows.
template <class T, class Access>
__global__ void __launch_bounds__(kThreads, 4)
    gather_kernel(const Problem problem, const T* table, const T* values, T* output) {
  const Place place(problem.width, Access::kSize);
  const int64_t first = place.item * kInFlight;
  if (first >= problem.rows) return;
  int64_t indices[kInFlight];
  Access of_values[kInFlight], of_table[kInFlight];
  bool in_range = true;
  APEX_UNROLL
  for (int k = 0; k < kInFlight; ++k) {
    const int64_t row = min(first + k, problem.rows - 1);
    indices[k] = problem.index[row];
    of_values[k] = Access::load(values + row * problem.width + place.column);
    in_range &= is_within(indices[k], problem.table_rows);
  }
  assert(in_range && "index_mul_2d: an index is not a row of in1");
  APEX_UNROLL
  for (int k = 0; k < kInFlight; ++k) of_table[k] = Access::load(table + indices[k] * problem.width + place.column);
  APEX_UNROLL
  for (int k = 0; k < kInFlight; ++k) {
    float products[Access::kSize], factors[Access::kSize];
    of_values[k].unpack(products);
    of_table[k].unpack(factors);
    APEX_UNROLL
    for (int i = 0; i < Access::kSize; ++i) products[i] *= factors[i];
    if (first + k < problem.rows) Access::of(products).store(output + (first + k) * problem.width + place.column);
  }
}

// Adds the products of the rows order[begin .. end). `first` and `second` point at this thread's column.
template <class T, class Access>
__device__ __forceinline__ void add_products(const Problem& problem, const int64_t* order, int64_t begin, int64_t end,
                                             const T* first, const T* second, float (&sums)[Access::kSize]) {
  for (; begin < end; begin += kInFlight) {
    int64_t rows[kInFlight];
    bool in_range = true;
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      rows[k] = order[min(begin + k, end - 1)];
      in_range &= is_within(rows[k], problem.rows);
    }
    assert(in_range);
    Access of_first[kInFlight] = {}, of_second[kInFlight] = {};
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (begin + k < end) of_first[k] = Access::load(first + rows[k] * problem.width);
      if (begin + k < end) of_second[k] = Access::load(second + rows[k] * problem.width);
    }
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      float a[Access::kSize], b[Access::kSize];
      of_first[k].unpack(a);
      of_second[k].unpack(b);
      APEX_UNROLL
      for (int i = 0; i < Access::kSize; ++i) sums[i] += a[i] * b[i];
    }
  }
}

// An item is a chunk.
template <class T, class Access>
__global__ void __launch_bounds__(kThreads, 4)
    chunk_kernel(const Problem problem, const Groups groups, const T* first, const T* second) {
  const Place place(problem.width, Access::kSize);
  const int64_t begin = place.item * kChunk, end = begin + kChunk;
  if (end > problem.rows) return;
  const int64_t first_row = groups.order[begin], last_row = groups.order[end - 1];
  assert(is_within(first_row, problem.rows) && is_within(last_row, problem.rows));
  if (problem.index[first_row] != problem.index[last_row]) return;
  float sums[Access::kSize] = {};
  add_products<T, Access>(problem, groups.order, begin, end, first + place.column, second + place.column, sums);
  APEX_UNROLL
  for (int i = 0; i < Access::kSize; ++i) groups.chunk_sums[place.item * problem.width + place.column + i] = sums[i];
}

// An item is a row of the table.
template <class T, class Access>
__global__ void __launch_bounds__(kThreads, 4)
    scatter_kernel(const Problem problem, const Groups groups, const T* first, const T* second, T* table) {
  const Place place(problem.width, Access::kSize);
  if (place.item >= problem.table_rows) return;
  const int64_t begin = groups.starts[place.item], end = groups.starts[place.item + 1];
  assert(0 <= begin && begin <= end && end <= problem.rows);
  const int64_t first_chunk = ceil_div(begin, kChunk), end_chunk = end / kChunk;
  const bool has_chunks = first_chunk < end_chunk;
  first += place.column;
  second += place.column;

  float sums[Access::kSize] = {};
  add_products<T, Access>(problem, groups.order, begin, has_chunks ? first_chunk * kChunk : end, first, second, sums);
  if (has_chunks) {
    for (int64_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
      APEX_UNROLL
      for (int i = 0; i < Access::kSize; ++i) sums[i] += groups.chunk_sums[chunk * problem.width + place.column + i];
    }
    add_products<T, Access>(problem, groups.order, end_chunk * kChunk, end, first, second, sums);
  }
  Access::of(sums).store(table + place.item * problem.width + place.column);
}

struct Plan {
  bool packed;
  int64_t accesses_per_row;

  Plan(const Problem& problem, const void* a, const void* b, const void* c) {
    const int pack_size = kPackBytes / size_of(problem.dtype);
    packed = problem.width % pack_size == 0 && is_pack_aligned(a) && is_pack_aligned(b) && is_pack_aligned(c);
    accesses_per_row = packed ? problem.width / pack_size : problem.width;
  }

  unsigned blocks(int64_t items) const { return static_cast<unsigned>(ceil_div(items * accesses_per_row, kThreads)); }
};

}  // namespace

Status gather(const Problem& problem, const void* table, const void* values, void* output, Stream stream) {
  const Plan plan(problem, table, values, output);
  const unsigned blocks = plan.blocks(ceil_div(problem.rows, kInFlight));
  if (blocks == 0) return {};
  dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = plan.packed ? gather_kernel<T, Pack<T>> : gather_kernel<T, Single<T>>;
    kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
        problem, static_cast<const T*>(table), static_cast<const T*>(values), static_cast<T*>(output));
  });
  return last_launch();
}

Status scatter(const Problem& problem, const Groups& groups, const void* first, const void* second, void* table,
               Stream stream) {
  const Plan plan(problem, first, second, table);
  const unsigned chunk_blocks = plan.blocks(problem.rows / kChunk), blocks = plan.blocks(problem.table_rows);
  if (blocks == 0) return {};
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    const T *a = static_cast<const T*>(first), *b = static_cast<const T*>(second);
    const auto sum_chunks = plan.packed ? chunk_kernel<T, Pack<T>> : chunk_kernel<T, Single<T>>;
    const auto sum_groups = plan.packed ? scatter_kernel<T, Pack<T>> : scatter_kernel<T, Single<T>>;
    if (chunk_blocks) sum_chunks<<<chunk_blocks, kThreads, 0, cuda_stream>>>(problem, groups, a, b);
    sum_groups<<<blocks, kThreads, 0, cuda_stream>>>(problem, groups, a, b, static_cast<T*>(table));
  });
  return last_launch();
}

}  // namespace apex::index_mul
