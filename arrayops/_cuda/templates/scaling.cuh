// Sums of squares that neither overflow nor underflow. A kernel first takes the quick, unscaled sum
// (QuickSquares). If that proves unsafe it takes the careful sum (Squares), which scales the values
// by a power of two that follows the largest so far.
// Exponents are biased, so that all-zero bits are an empty sum.
#include "runtime/packs.cuh"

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

// The biased exponent of the largest magnitude, capped so that its scale is a normal number.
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
DEVICE Real scale_for(int exponent) {
  return power_of_two<Real>(BIAS<Real> - exponent);
}

// Whether the squares of an element type can overflow or underflow the type they are summed in.
template <class T>
constexpr bool can_be_unsafe =
    same<T, bfloat16> || same<T, float32> || same<T, float64> || is_complex<T>;

template <class Real, int N>
struct Scaled {
  Pack<Real, N> values;
  int exponent;
};

template <class Real, class T, int N>
DEVICE Scaled<Real, N> scaled(const Pack<T, N>& elements) {
  const auto values = convert_each<Real>(elements);
  if constexpr (!can_be_unsafe<T>) {
    return {values, BIAS<Real>};
  } else {
    const int exponent = peak_exponent(values);
    const Real scale = scale_for<Real>(exponent);
    return {generate<N>([&](int k) { return values.at[k] * scale; }), exponent};
  }
}

template <class Real>
struct Squares {
  Real total;  // the sum of the squares of the scaled values
  int exponent;

  template <int N>
  static DEVICE Squares of(const Scaled<Real, N>& x) {
    return {dot_as<Real>(x.values, x.values), x.exponent};
  }

  // The factor that takes a value from this scale to that of a larger exponent.
  DEVICE Real rescale(int larger) const { return power_of_two<Real>(exponent - larger); }

  DEVICE Squares operator+(const Squares& other) const {
    const int larger = max(exponent, other.exponent);
    const Real own = rescale(larger), others = other.rescale(larger);
    return {total * own * own + other.total * others * others, larger};
  }

  DEVICE Squares with_eps(float64 eps) const {
    return eps == 0 ? *this : *this + of(scaled<Real>(Pack<Real, 1>{{convert<Real>(eps)}}));
  }
};

// A threshold: 2**power for float32, and 2**(8 * power) for float64, whose range is 8 times wider.
template <class Real>
DEVICE auto limit(int power) {
  return plain(power_of_two<Real>(same<Real, float32> ? power : 8 * power));
}

template <class Real>
DEVICE bool is_normal(Real a) {
  return (fabs(plain(a)) >= plain(power_of_two<Real>(1 - BIAS<Real>))) & isfinite(plain(a));
}

template <class Real>
struct QuickSquares {
  Real total;

  template <class T, int N>
  static DEVICE QuickSquares of(const Pack<T, N>& x) {
    const Real total = dot_as<Real>(x, x);
    // A zero total must mean a zero vector, so if all the squares underflow, return an unsafe
    // total.
    // With && in place of &, the elements would have to stay in registers until the total is known.
    const bool all_underflowed = can_be_unsafe<T> && (is_zero(total) & has_nonzero(x));
    return {all_underflowed ? Real{limit<Real>(-126)} : total};
  }

  DEVICE QuickSquares operator+(QuickSquares other) const { return {total + other.total}; }

  // The limits leave room to add up many partial totals. NaN is safe, as no scale would change it.
  DEVICE bool is_safe() const {
    return !((plain(total) > limit<Real>(100)) | (plain(total) < limit<Real>(-100))) |
           is_zero(total);
  }

  DEVICE Squares<Real> as_careful() const { return {total, is_zero(total) ? 0 : BIAS<Real>}; }
};

// A vector's length, kept as two factors because it may not be representable itself: the length is
// 1 / (scale * inverse). Dividing by the Length of a zero vector gives 0.
template <class Real>
struct Length {
  Real scale, inverse;

  static DEVICE Length of(const Squares<Real>& squares) {
    const Real inverse = is_zero(squares.total) ? Real{} : Real{rsqrt(plain(squares.total))};
    return {scale_for<Real>(squares.exponent), inverse};
  }

  // Applies the scale, unless T, the vector's element type, is one that is never scaled.
  template <class T>
  DEVICE Real scaled_as(Real value) const {
    return can_be_unsafe<T> ? value * scale : value;
  }

  // Given an element of the vector itself, returns that element of the unit vector.
  template <class T>
  DEVICE Real unit(T element) const {
    return scaled_as<T>(convert<Real>(element)) * inverse;
  }

  template <class T>
  DEVICE Real divide(Real value) const {
    return scaled_as<T>(value * inverse);
  }
};
