// The only compiler-specific spellings in the tree.
#pragma once

// APEX_HD marks code that the host and the GPU share. It is always inlined: the CPU drivers are compiled once per
// instruction set, and an out-of-line copy built for AVX2 could be the one that the linker keeps for every CPU.
#if defined(__CUDACC__)
#define APEX_HD __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define APEX_HD __forceinline
#else
#define APEX_HD [[gnu::always_inline]] inline
#endif

// Arrays stay in GPU registers only while every loop over them is unrolled.
#if defined(__CUDA_ARCH__)
#define APEX_UNROLL _Pragma("unroll")
#else
#define APEX_UNROLL
#endif

// Before a loop whose iterations do not depend on each other, whatever its pointers may alias.
#if defined(_MSC_VER)
#define APEX_INDEPENDENT __pragma(loop(ivdep))
#else
#define APEX_INDEPENDENT _Pragma("GCC ivdep")
#endif

#if defined(_WIN32)
#define APEX_EXPORT __declspec(dllexport)
#else
#define APEX_EXPORT [[gnu::visibility("default")]]
#endif

// A hint to bring an address, which need not be valid, into the CPU's cache.
#if defined(_MSC_VER)
#include <xmmintrin.h>
#define APEX_PREFETCH(address) _mm_prefetch(address, _MM_HINT_T0)
#else
#define APEX_PREFETCH(address) __builtin_prefetch(address)
#endif
