// What the casts read. A source cuts its input into tiles, loads a run of a row, and computes that run of each of its
// outputs. The first kInFirst outputs go to the first target, and any other to the second. A run of zeros gives zeros.
// A thread has kInFlight runs under way, and a multiprocessor kResident blocks.
#pragma once

#include "cuda/activation.cuh"
#include "cuda/vector.cuh"
#include "fp8/fp8.h"

namespace apex::fp8 {

constexpr int kTile = 128;  // rows and columns, so that both layouts are written in whole cache lines
constexpr int kRun = 8;

struct Tile {
  int64_t row, column;  // in the target
  int rows, columns;    // that exist
  int64_t first, stride;
  const void* data;
};

APEX_HD int64_t tiles_of(int64_t rows, int64_t columns) { return ceil_div(rows, kTile) * ceil_div(columns, kTile); }

__device__ __forceinline__ Tile tile_of(uint32_t index, const Part& part) {
  const auto across = static_cast<uint32_t>(ceil_div(part.columns, kTile));
  const int64_t row = int64_t{index / across} * kTile, column = int64_t{index % across} * kTile;
  const auto within = [](int64_t left) { return static_cast<int>(left < kTile ? left : kTile); };
  return {part.row + row,
          part.column + column,
          within(part.rows - row),
          within(part.columns - column),
          row * part.columns + column,
          part.columns,
          part.data};
}

template <class T>
__device__ __forceinline__ cuda::Vector<T, kRun> load_run(const void* data, int64_t index) {
  return cuda::Vector<T, kRun>::load(static_cast<const T*>(data) + index);
}

template <class T>
__device__ __forceinline__ cuda::Vector<T, kRun> load_run(const Tile& tile, int row, int column) {
  return load_run<T>(tile.data, tile.first + row * tile.stride + column);
}

template <class T>
struct PlainSource {
  static constexpr int kOutputs = 1, kInFirst = 1, kInFlight = 16 / sizeof(T), kResident = 4;
  using Loaded = cuda::Vector<T, kRun>;
  Parts parts;

  int64_t tiles() const {
    int64_t count = 0;
    for (int i = 0; i < parts.count; ++i) count += tiles_of(parts.each[i].rows, parts.each[i].columns);
    return count;
  }

  __device__ __forceinline__ Tile tile(uint32_t index) const {
    Part part = parts.each[0];
    APEX_UNROLL
    for (int i = 1; i < kMostParts; ++i) {
      const auto count = static_cast<uint32_t>(tiles_of(part.rows, part.columns));
      if (index < count) break;
      index -= count, part = parts.each[i];
    }
    return tile_of(index, part);
  }

  // Of an output's columns in its target.
  __device__ __forceinline__ int64_t shift_of(int) const { return 0; }

  __device__ __forceinline__ Loaded load(const Tile& tile, int row, int column) const {
    return load_run<T>(tile, row, column);
  }

  __device__ __forceinline__ void compute(const Loaded& loaded, float (&values)[kOutputs][kRun]) const {
    loaded.unpack(values[0]);
  }
};

template <class T>
struct GatedRun {
  cuda::Vector<T, kRun> gate, up;

  static __device__ __forceinline__ GatedRun load(const Gated& gated, int64_t index) {
    return {load_run<T>(gated.gate, index), load_run<T>(gated.up, index)};
  }

  // Calls `use(i, product, slope by the gate, slope by the value)` for each element.
  template <class Use>
  __device__ __forceinline__ void for_each(Activation activation, Use use) const {
    float gates[kRun], values[kRun];
    gate.unpack(gates);
    up.unpack(values);
    cuda::with_activation<T>(activation, [&](auto curve) {
      APEX_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const cuda::Activated activated = curve(gates[i]);
        use(i, values[i] * activated.value, values[i] * activated.slope, activated.value);
      }
    });
  }
};

// The gate's gradient, the value's, and the product.
template <class T>
struct GradientSource {
  static constexpr int kOutputs = 3, kInFirst = 2, kInFlight = 8 / sizeof(T), kResident = 2;
  struct Loaded {
    GatedRun<T> inputs;
    cuda::Vector<T, kRun> grad;
  };
  Gated gated;
  const void* grad;
  bool gate_last;

  int64_t tiles() const { return tiles_of(gated.rows, gated.columns); }

  __device__ __forceinline__ Tile tile(uint32_t index) const {
    return tile_of(index, {grad, gated.rows, gated.columns, 0, 0});
  }

  __device__ __forceinline__ int64_t shift_of(int output) const {
    return output == (gate_last ? 0 : 1) ? gated.columns : 0;
  }

  __device__ __forceinline__ Loaded load(const Tile& tile, int row, int column) const {
    return {GatedRun<T>::load(gated, (tile.row + row) * gated.stride + tile.column + column),
            load_run<T>(tile, row, column)};
  }

  __device__ __forceinline__ void compute(const Loaded& loaded, float (&values)[kOutputs][kRun]) const {
    float of_product[kRun];
    loaded.grad.unpack(of_product);
    loaded.inputs.for_each(gated.activation, [&](int i, float product, float by_gate, float by_value) {
      values[0][i] = of_product[i] * by_gate, values[1][i] = of_product[i] * by_value, values[2][i] = product;
    });
  }
};

// Only for measuring: bounds of GradientSource's outputs, from a third of its bytes.
template <class T>
struct BoundSource {
  static constexpr int kOutputs = 2, kInFirst = 1, kInFlight = 16 / sizeof(T), kResident = 3;
  struct Loaded {
    cuda::Vector<T, kRun> grad;
    float2 bounds;
  };
  Part grad;
  const Bounds* bounds;

  int64_t tiles() const { return tiles_of(grad.rows, grad.columns); }

  __device__ __forceinline__ Tile tile(uint32_t index) const { return tile_of(index, grad); }

  __device__ __forceinline__ Loaded load(const Tile& tile, int row, int column) const {
    return {load_run<T>(tile, row, column), *reinterpret_cast<const float2*>(bounds + tile.row + row)};
  }

  __device__ __forceinline__ void compute(const Loaded& loaded, float (&values)[kOutputs][kRun]) const {
    loaded.grad.unpack(values[0]);
    APEX_UNROLL
    for (int i = 0; i < kRun; ++i) values[0][i] *= loaded.bounds.y, values[1][i] = loaded.bounds.x;
  }
};

}  // namespace apex::fp8
