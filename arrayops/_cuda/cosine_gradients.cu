// The cosine gradients: a kernel each for two common layouts, and a reduction for any other.
#include "cosine_columns.cuh"
#include "cosine_rows.cuh"

// One side's gradient, given each pair's Geometry, summed over that side's broadcast axes.
template <class Real, class Out, bool FOR_Y>
struct CosineGradient {
  using State = Real;
  using Result = Out;

  template <bool CAREFUL, class X, class Y, class Dout, int N>
  static DEVICE State fold(const Pack<X, N>& x, const Pack<Y, N>& y,
                           const Pack<Geometry<Real>, N>& geometry, const Pack<Dout, N>& dout) {
    return sum(generate<N>([&](int k) {
      return geometry.at[k].template gradient<FOR_Y, true>(x.at[k], y.at[k],
                                                           convert<Real>(dout.at[k]));
    }));
  }

  static DEVICE Result finish(State total) { return convert<Result>(total); }
};
