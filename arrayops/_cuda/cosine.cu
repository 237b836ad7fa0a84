#include "templates/moments.cuh"
#include "templates/reduce.cuh"

// A reduction to each pair's cosine or, if Out is Geometry<Real>, to what its gradients need.
template <class Real, class Out>
struct Cosine {
  using State = Moments<Real>;
  using Result = Out;

  template <bool CAREFUL, class X, class Y, int N, class... Unused>
  static DEVICE auto fold(const Pack<X, N>& x, const Pack<Y, N>& y, const Unused&...) {
    if constexpr (CAREFUL) {
      return State::of(x, y);
    } else {
      return QuickMoments<Real>::of(x, y);
    }
  }

  static DEVICE Result finish(const State& moments, float64) {
    if constexpr (same<Result, Geometry<Real>>) {
      return Result::of(moments);
    } else {
      return convert<Result>(moments.template cosine<same<Result, Real>>());
    }
  }
};
