#include "templates/elementwise.cuh"
#include "templates/scaling.cuh"

template <class Real>
DEVICE Real sign_of_nonzero(Real x) {
  return isnan(plain(x)) ? x : Real{copysign(decltype(plain(x))(1), plain(x))};
}

// Returns x / abs(x), even where abs(x) is subnormal, overflows or is infinite.
template <class Real>
DEVICE Complex<Real> direction(Complex<Real> x) {
  if (isinf(plain(x.real)) || isinf(plain(x.imag))) {
    const auto in_the_limit = [](Real part) {
      return isinf(plain(part)) ? sign_of_nonzero(part) : part * Real{0};
    };
    x = {in_the_limit(x.real), in_the_limit(x.imag)};
  }
  const auto parts = scaled<Real>(Pack<Real, 2>{{x.real, x.imag}}).values;
  const Real length{sqrt(plain(dot_as<Real>(parts, parts)))};
  return {parts.at[0] / length, parts.at[1] / length};
}

// Working is the real or integer type that the arithmetic is done in.
template <class Working>
struct AbsGrad {
  template <class X, class Dout>
  static DEVICE auto apply(X element, Dout dout_element) {
    const Working dout = convert<Working>(dout_element);
    if constexpr (is_complex<X>) {
      const bool zero = is_zero(element.real) && is_zero(element.imag);
      return zero ? X{} : direction(element) * dout;
    } else if constexpr (same<Working, float32> || same<Working, float64>) {
      const Working x = convert<Working>(element);
      return is_zero(x) ? Working{} : sign_of_nonzero(x) * dout;
    } else {
      return Working(element == 0 ? 0 : element > 0 ? dout : 0 - dout);
    }
  }
};

template <class Real>
struct AbsDoubleGrad {
  template <class X, class Ddx>
  static DEVICE Real apply(X x, Ddx ddx_element) {
    if constexpr (is_complex<X>) {
      if (is_zero(x.real) && is_zero(x.imag)) return {};
      const X unit = direction(x), ddx = convert<X>(ddx_element);
      return unit.real * ddx.real + unit.imag * ddx.imag;
    } else {
      return AbsGrad<Real>::apply(x, ddx_element);
    }
  }
};
