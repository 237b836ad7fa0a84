// Ops that divide vectors by their lengths: normalize, its gradient, and the L2 norm's gradient.
#include "norms.cu"
#include "templates/moments.cuh"
#include "templates/vectors.cuh"

// Divides by a vector's length. `length` is that of the vector times `scale`, and `inverse` is
// roughly 1 / length. All three are 0 for a zero vector.
template <class Real>
struct Divisor {
  Real scale, length, inverse;

  static DEVICE Divisor of(const Squares<Real>& squares) {
    // One step of Newton's method gives the root, with none of the branches of sqrt.
    const auto rough = Length<Real>::of(squares);
    const Real root = squares.total * rough.inverse;
    const Real error = multiply_add(Real{} - root, root, squares.total);
    const Real scale = is_zero(squares.total) ? Real{} : rough.scale;
    return {scale, multiply_add(error, rough.inverse * Real{0.5}, root), rough.inverse};
  }

  // Multiplies by `inverse` and corrects once, which is as good as a true division. The result is
  // NaN if the length is infinite.
  template <class X>
  DEVICE auto divide(X x) const {
    if constexpr (is_complex<X>) {
      return Complex<Real>{divide(x.real), divide(x.imag)};
    } else {
      const Real value = convert<Real>(x) * scale, rough = value * inverse;
      return multiply_add(multiply_add(Real{} - rough, length, value), inverse, rough);
    }
  }
};

template <class Real>
struct Normalize : SumOfSquares<Real> {
  using Result = Divisor<Real>;
  static constexpr int INPUTS = 1;

  static DEVICE Result finish(Squares<Real> squares, float64) { return Result::of(squares); }

  template <int, class X, class Out>
  static DEVICE auto apply(const Result& divisor, X x, Out) {
    return divisor.divide(x);
  }
};

template <class Real>
struct NormGrad : Normalize<Real> {
  static constexpr int INPUTS = 2;

  static DEVICE Divisor<Real> finish(Squares<Real> squares, float64 eps) {
    return Divisor<Real>::of(eps == 0 || is_zero(squares.total) ? squares : squares.with_eps(eps));
  }

  template <int, class X, class Dout, class Out>
  static DEVICE auto apply(const Divisor<Real>& divisor, X x, Dout dout, Out) {
    const Real given = convert<Real>(dout);  // converting inside the ?: crashes NVRTC 12.0 and 12.1
    const Real weight = is_zero(divisor.scale) ? Real{} : given;
    const Real ratio = weight * divisor.inverse, factor = ratio * divisor.scale;
    // Prefer a single factor, as x over its length may underflow where the result doesn't.
    if (!(is_normal(ratio) & is_normal(factor))) return divisor.divide(x) * weight;
    return convert<decltype(divisor.divide(x))>(x) * factor;
  }
};

// A zero vector's gradient is 0, except that with PASSES_NAN it is NaN where `dout` isn't finite.
template <class Real, bool PASSES_NAN>
struct NormalizeGrad {
  using State = Moments<Real>;
  static constexpr int INPUTS = 2;

  struct Result {  // all zero for a zero vector
    Length<Real> x;
    Real dout_scale;
    Real along;          // the projection of scaled dout on scaled x, as a multiple of scaled x
    Real first, second;  // two factors that undo both scales; their product may be out of range
  };

  template <bool CAREFUL, class X, class Dout, int N, class... Unused>
  static DEVICE auto fold(const Pack<X, N>& x, const Pack<Dout, N>& dout, const Unused&...) {
    if constexpr (is_complex<X>) {
      using Parts = Pack<Real, 2 * N>;
      return fold<CAREFUL>(bit_cast<Parts>(x), bit_cast<Parts>(convert_each<X>(dout)));
    } else if constexpr (CAREFUL) {
      return State::of(x, dout);
    } else {
      return QuickMoments<Real>::of(x, dout);
    }
  }

  static DEVICE Result finish(const State& moments, float64) {
    if (is_zero(moments.x.total)) return {};
    const auto x = Length<Real>::of(moments.x);
    const int power = moments.y.exponent - moments.x.exponent;
    return {x, scale_for<Real>(moments.y.exponent), moments.xy * x.inverse * x.inverse,
            power_of_two<Real>(power / 2), power_of_two<Real>(power - power / 2)};
  }

  template <int, class X, class Dout, class Out>
  static DEVICE auto apply(const Result& factors, X x, Dout dout, Out out) {
    if constexpr (is_complex<X>) {
      const X both = convert<X>(dout);
      return X{apply<0>(factors, x.real, both.real, out),
               apply<0>(factors, x.imag, both.imag, out)};
    } else {
      const Real across = multiply_add(Real{} - factors.along, convert<Real>(x) * factors.x.scale,
                                       convert<Real>(dout) * factors.dout_scale);
      const Real result = across * factors.x.inverse * factors.first * factors.second;
      return PASSES_NAN || !is_zero(factors.dout_scale) ? result : Real{};
    }
  }
};
