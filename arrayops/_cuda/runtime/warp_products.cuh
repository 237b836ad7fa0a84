// Small matrix products by a whole warp: on tensor cores, or by shuffles on cards that lack them.
//
// A warp is eight quads of four lanes. Quad g holds row g of `a` and column g of `b`, and each of
// its lanes holds a quarter of their terms. Lane t of the quad gets the dot products of row g with
// columns 2t and 2t + 1. If `a` has 16 rows, the quad also takes row g + 8.
#include "runtime/packs.cuh"

#ifndef PRODUCTS_ARCH  // a test sets this, to run the code for older cards
#define PRODUCTS_ARCH __CUDA_ARCH__
#endif

DEVICE int own_lane() { return threadIdx.x % 32; }
DEVICE int own_quad() { return threadIdx.x % 32 / 4; }
DEVICE int lane_in_quad() { return threadIdx.x % 4; }

template <class T>
DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

template <class T>
DEVICE T add_within_quad(T value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

// Two float16 values, the first in the low bits.
using Halves = uint32;

DEVICE Halves round_to_halves(float first, float second) {
#if PRODUCTS_ARCH >= 800
  Halves halves;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(second), "f"(first));
  return halves;
#else
  return round_to_float16({first}).bits | uint32(round_to_float16({second}).bits) << 16;
#endif
}

DEVICE float half_at(Halves halves, int index) {
  return plain(widen(float16{uint16(halves >> 16 * index)}));
}

// A float16 product over 8 terms, two per lane. `upper` is of row g, and `lower` of row g + 8.
#if PRODUCTS_ARCH >= 750
DEVICE float4 add_half_products(float4 sums, Halves upper, Halves lower, Halves b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(upper), "r"(lower), "r"(b));
  return sums;
}
#else
__device__ __noinline__ float4 add_half_products(float4 sums, Halves upper, Halves lower,
                                                 Halves b) {
  const auto add = [](float sum, Halves x, Halves y) {
    return fmaf(half_at(x, 1), half_at(y, 1), fmaf(half_at(x, 0), half_at(y, 0), sum));
  };
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const int of_row = 4 * own_quad() + t, of_column = 8 * lane_in_quad() + t;
    const Halves top = from_lane(upper, of_row), bottom = from_lane(lower, of_row);
    const Halves left = from_lane(b, of_column), right = from_lane(b, of_column + 4);
    sums = {add(sums.x, top, left), add(sums.y, top, right), add(sums.z, bottom, left),
            add(sums.w, bottom, right)};
  }
  return sums;
}
#endif

// A float16 product over 16 terms. In `a`, x and z belong to row g, and y and w to row g + 8. In
// `sums`, x and y belong to row g, and z and w to row g + 8.
DEVICE void add_products(float4& sums, uint4 a, uint2 b) {
#if PRODUCTS_ARCH >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
  sums = add_half_products(add_half_products(sums, a.x, a.y, b.x), a.z, a.w, b.y);
#endif
}

// A float64 product of 8 rows, over 4 terms. The terms are added in order, each as if by `fma`.
DEVICE void add_products(double2& sums, float64 a, float64 b) {
#if PRODUCTS_ARCH >= 800
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(sums.x), "+d"(sums.y)
               : "d"(a), "d"(b));
#else
#pragma unroll 1
  for (int t = 0; t < 4; ++t) {
    const float64 term = from_lane(a, 4 * own_quad() + t);
    sums.x = fma(term, from_lane(b, 8 * lane_in_quad() + t), sums.x);
    sums.y = fma(term, from_lane(b, 8 * lane_in_quad() + 4 + t), sums.y);
  }
#endif
}

// The float64 product for 16 rows, which Hopper multiplies as quickly as 8.
DEVICE void add_products(double2& upper_sums, double2& lower_sums, float64 upper, float64 lower,
                         float64 b) {
#if PRODUCTS_ARCH == 900
  asm volatile(
      "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+d"(upper_sums.x), "+d"(upper_sums.y), "+d"(lower_sums.x), "+d"(lower_sums.y)
      : "d"(upper), "d"(lower), "d"(b));
#else
  add_products(upper_sums, upper, b);
  add_products(lower_sums, lower, b);
#endif
}
