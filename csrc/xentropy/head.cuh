// What the kernels of a head share: a block's walks along its row of products, and the logits that they stand for.
#pragma once

#include "xentropy/row.cuh"

namespace apex::xentropy {

constexpr int kInFlight = 4;  // packs that a thread loads at once

// Gives a product's logit, and the logit's slope.
template <class T, bool kCapped>
struct Logit {
  float scale, cap, inner_scale;

  __device__ explicit Logit(const Logits& logits)
      : scale(logits.scale), cap(logits.cap), inner_scale(kCapped ? logits.scale / logits.cap : 0.0f) {}

  __device__ __forceinline__ float2 operator()(float product) const {
    // Never fused into a later sum: every walk must round a logit alike.
    if (!kCapped) return {__fmul_rn(product, scale), scale};
    const float unit = cuda::tanh_for<T>(product * inner_scale);
    return {__fmul_rn(unit, cap), scale * fmaf(-unit, unit, 1.0f)};
  }
};

// The row of this block. Between `read` and `overwrite`, its first `held_packs` wait in dynamic shared memory.
template <class T>
struct HeadRow {
  static constexpr int kSize = Pack<T>::kSize;

  T* products;
  Peeled<T> peeled;
  T* aligned;
  int packs, singles, threads, step, held_packs;

  __device__ HeadRow(const Problem& problem, int held_packs)
      : products(static_cast<T*>(const_cast<void*>(problem.logits)) + int64_t{blockIdx.x} * problem.row_stride),
        peeled(products, problem.classes),
        aligned(products + peeled.head),
        packs(static_cast<int>(peeled.packs)),
        singles(static_cast<int>(peeled.singles)),
        threads(blockDim.x),
        step(kInFlight * threads),
        held_packs(held_packs) {}

  __device__ __forceinline__ void clear() const {
    for (int pack = threadIdx.x; pack < packs; pack += threads) Pack<T>{}.store(aligned + pack * kSize);
    for (int single = threadIdx.x; single < singles; single += threads) products[peeled.column_of_single(single)] = T{};
  }

  // Calls `visit(values, column of the first)` for this thread's runs of products. Returns an `end` for `overwrite`.
  template <class Visit>
  __device__ __forceinline__ int read(Visit visit) const {
    for (int single = threadIdx.x; single < singles; single += threads) {
      const int64_t column = peeled.column_of_single(single);
      float value[1] = {widen(products[column])};
      visit(value, static_cast<int>(column));
    }
    int first = threadIdx.x;
    for (; first < packs; first += step) {
      Pack<T> loaded[kInFlight] = {};
      APEX_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        if (const int pack = first + k * threads; pack < packs) loaded[k] = Pack<T>::load(aligned + pack * kSize);
      }
      APEX_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const int pack = first + k * threads;
        if (pack >= packs) break;
        if (pack < held_packs) held()[pack] = loaded[k];
        float values[kSize];
        loaded[k].unpack(values);
        visit(values, static_cast<int>(peeled.column_of_pack(pack)));
      }
    }
    return first;
  }

  // For a row that has not been read.
  __device__ __forceinline__ int end() const { return threadIdx.x + (packs + step - 1) / step * step; }

  // Replaces each of this thread's products with `map(product)`. It goes backwards, to find the end of the row in L2.
  template <class Map>
  __device__ __forceinline__ void overwrite(int end, Map map) const {
    for (int first = end - step; first >= 0; first -= step) {
      Pack<T> loaded[kInFlight] = {};
      APEX_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const int pack = first + k * threads;
        if (pack < packs) loaded[k] = pack < held_packs ? held()[pack] : Pack<T>::load(aligned + pack * kSize);
      }
      APEX_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const int pack = first + k * threads;
        if (pack >= packs) break;
        float values[kSize];
        loaded[k].unpack(values);
        APEX_UNROLL
        for (float& value : values) value = map(value);
        Pack<T>::of(values).store(aligned + pack * kSize);
      }
    }
    for (int single = threadIdx.x; single < singles; single += threads) {
      T& product = products[peeled.column_of_single(single)];
      product = narrow<T>(map(widen(product)));
    }
  }

 private:
  // Each thread reads only what it wrote.
  static __device__ __forceinline__ Pack<T>* held() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<Pack<T>*>(shared);
  }
};

}  // namespace apex::xentropy
