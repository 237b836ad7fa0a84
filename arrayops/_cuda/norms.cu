#include "templates/elementwise.cuh"
#include "templates/reduce.cuh"

template <class Real>
struct SumOfSquares {
  using State = Squares<Real>;

  template <bool CAREFUL, class T, int N, class... Unused>
  static DEVICE auto fold(const Pack<T, N>& x, const Unused&...) {
    if constexpr (is_complex<T>) {
      return fold<CAREFUL>(bit_cast<Pack<decltype(T::real), 2 * N>>(x));
    } else if constexpr (CAREFUL) {
      return State::of(scaled<Real>(x));
    } else {
      return QuickSquares<Real>::of(x);
    }
  }

  // The map step of the ReductionKernel. Each Item is 16 bytes that hold elements of type T.
  template <class T, class Item>
  static DEVICE State fold_items(const Item& first, const Item& second) {
    const auto x = bit_cast<Pack<T, 32 / sizeof(T)>>(Pack<Item, 2>{{first, second}});
    return fold<true>(x);
  }
};

template <class Real, class Out>
struct Norm : SumOfSquares<Real> {
  using Result = Out;

  static DEVICE Result finish(Squares<Real> squares, float64 eps) {
    squares = squares.with_eps(eps);
    const int power = squares.exponent - BIAS<Real>;  // applied in halves: 2**power may underflow
    const Real root{sqrt(plain(squares.total))};
    return convert<Result>(root * power_of_two<Real>(power / 2) *
                           power_of_two<Real>(power - power / 2));
  }
};

template <class Real, class Out>
struct SquaredNorm : SumOfSquares<Real> {
  using Result = Out;

  static DEVICE Result finish(Squares<Real> squares, float64) {
    const Real unit = power_of_two<Real>(squares.exponent - BIAS<Real>);
    return convert<Result>(squares.total * unit * unit);
  }
};

template <class Real>
struct SquaredNormGrad {
  template <class X, class Dout>
  static DEVICE auto apply(X x, Dout dout) {
    // Doubling comes last: 2 * dout could overflow where the result doesn't.
    if constexpr (is_complex<X>) {
      return x * convert<Real>(dout) * Real{2};
    } else {
      return convert<Real>(x) * convert<Real>(dout) * Real{2};
    }
  }
};
