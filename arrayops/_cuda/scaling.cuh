// Sums of squares that neither overflow nor underflow: values are scaled by a power of two that
// follows the largest one seen so far. Exponents are biased, so that all-zero bits mean "empty".
#include "packs.cuh"

template <class Real>
constexpr int BIAS = same<Real, float32> ? 127 : 1023;

// 2**power, or 0 if that is too small to be a normal number.
template <class Real>
DEVICE Real power_of_two(int power) {
  const int field = max(power + BIAS<Real>, 0);
  if constexpr (same<Real, float32>) {
    return {__int_as_float(field << 23)};
  } else {
    return __hiloint2double(field << 20, 0);
  }
}

// The exponent of the largest value, capped so that its scale is a normal number.
template <class Real, int N>
DEVICE int peak_exponent(const Pack<Real, N>& values) {
  auto peak = fabs(plain(values.at[0]));
#pragma unroll
  for (int k = 1; k < N; ++k) peak = fmax(peak, fabs(plain(values.at[k])));
  if constexpr (same<Real, float32>) {
    return min((__float_as_int(peak) >> 23) & 0xff, 2 * BIAS<Real> - 1);
  } else {
    return min((__double2hiint(peak) >> 20) & 0x7ff, 2 * BIAS<Real> - 1);
  }
}

template <class Real>
DEVICE Real scale_for(int exponent) { return power_of_two<Real>(BIAS<Real> - exponent); }

template <class Real, int N>
struct Scaled {
  Pack<Real, N> values;
  int exponent;
};

template <class Real, class T, int N>
DEVICE Scaled<Real, N> scaled(const Pack<T, N>& elements) {
  const auto values = convert_each<Real>(elements);
  if constexpr (same<T, float16>) {  // its whole range is safe
    return {values, BIAS<Real>};
  } else {
    const int exponent = peak_exponent(values);
    const Real scale = scale_for<Real>(exponent);
    return {generate<N>([&](int k) { return values.at[k] * scale; }), exponent};
  }
}

template <class Real>
struct Squares {
  Real total;  // of the scaled values
  int exponent;

  template <int N>
  static DEVICE Squares of(const Scaled<Real, N>& x) {
    return {dot(x.values, x.values), x.exponent};
  }

  // The factor that takes a value from this scale to that of a larger exponent.
  DEVICE Real rescale(int larger) const { return power_of_two<Real>(exponent - larger); }

  DEVICE Squares operator+(const Squares& other) const {
    const int larger = max(exponent, other.exponent);
    const Real own = rescale(larger), others = other.rescale(larger);
    return {total * (own * own) + other.total * (others * others), larger};
  }
};
