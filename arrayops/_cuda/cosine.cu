#include "reduce.cuh"
#include "scaling.cuh"

// The sums of x * x, y * y and x * y, each vector at its own scale.
template <class Real>
struct Moments {
  Squares<Real> x, y;
  Real xy;

  template <class X, class Y, int N>
  static DEVICE Moments of(const Pack<X, N>& x_elements, const Pack<Y, N>& y_elements) {
    const auto x = scaled<Real>(x_elements);
    const auto y = scaled<Real>(y_elements);
    return {Squares<Real>::of(x), Squares<Real>::of(y), dot(x.values, y.values)};
  }

  // All three sums take the same steps, so that for x == y they are equal and the cosine is 1.
  DEVICE Moments operator+(const Moments& other) const {
    const Squares<Real> x_total = x + other.x, y_total = y + other.y;
    const auto rescaled = [&](const Moments& part) {
      return part.xy * (part.x.rescale(x_total.exponent) * part.y.rescale(y_total.exponent));
    };
    return {x_total, y_total, rescaled(*this) + rescaled(other)};
  }

  // False if the other vector holds NaN or inf.
  DEVICE bool has_zero_vector() const { return is_zero(x.total * y.total); }

  DEVICE Real cosine() const {
    if (has_zero_vector()) return {};
    const Real ratio = xy / Real{sqrt(plain(x.total * y.total))};
    return plain(ratio) > 1 ? Real{1} : plain(ratio) < -1 ? Real{-1} : ratio;
  }
};

// A vector's length is 1 / (scale * inverse), which itself may not be representable.
template <class Real>
struct Length {
  Real scale, inverse;

  static DEVICE Length of(const Squares<Real>& squares) {
    return {scale_for<Real>(squares.exponent), Real{rsqrt(plain(squares.total))}};
  }

  template <class T>
  DEVICE Real unit(T element) const { return convert<Real>(element) * scale * inverse; }
};

// What the gradients need to know of a pair. All zero if either vector is.
template <class Real>
struct Geometry {
  Length<Real> x, y;
  Real cosine;

  static DEVICE Geometry of(const Moments<Real>& moments) {
    if (moments.has_zero_vector()) return {};
    return {Length<Real>::of(moments.x), Length<Real>::of(moments.y), moments.cosine()};
  }

  // One element of the gradient for x, or with FOR_Y that for y.
  template <bool FOR_Y, class X, class Y>
  DEVICE Real gradient(X x_element, Y y_element, Real dout) const {
    const Length<Real>& own = FOR_Y ? y : x;
    const Real x_unit = x.unit(x_element), y_unit = y.unit(y_element);
    const Real across = multiply_add(Real{} - cosine, FOR_Y ? y_unit : x_unit, FOR_Y ? x_unit : y_unit);
    const Real gain = is_zero(own.scale) ? Real{} : own.inverse * dout;
    return across * gain * own.scale;
  }
};

// With Out = Geometry<Real>, the first half of the general gradient.
template <class Real, class Out>
struct Cosine {
  using State = Moments<Real>;
  using Result = Out;

  template <class X, class Y, int N>
  static DEVICE State fold(const Pack<X, N>& x, const Pack<Y, N>& y) { return State::of(x, y); }

  static DEVICE Result finish(const State& moments) {
    if constexpr (same<Result, Geometry<Real>>) {
      return Result::of(moments);
    } else {
      return convert<Result>(moments.cosine());
    }
  }
};

// The second half: one side's gradient, summed over the axes along which that side is broadcast.
template <class Real, class Out, bool FOR_Y>
struct CosineGradient {
  using State = Real;
  using Result = Out;

  template <class X, class Y, class Dout, int N>
  static DEVICE State fold(const Pack<X, N>& x, const Pack<Y, N>& y,
                           const Pack<Geometry<Real>, N>& geometry, const Pack<Dout, N>& dout) {
    return sum(generate<N>([&](int k) {
      return geometry.at[k].template gradient<FOR_Y>(x.at[k], y.at[k], convert<Real>(dout.at[k]));
    }));
  }

  static DEVICE Result finish(State total) { return convert<Result>(total); }
};

// Both gradients in one read, for contiguous rows that fit in registers: each lane (threadIdx.x)
// holds LOADS packs of WIDTH elements. With ONE_Y a single y meets every x, and each block
// writes the sum of its rows' dy as one row of `dy`.
template <class Real, class X, class Y, class Dout, class Dx, class Dy, int WIDTH, int LOADS, bool ONE_Y>
struct FusedCosineGradient {
  static constexpr int HELD = WIDTH * LOADS;

  struct Layout {
    int64 rows, packs;  // `packs` to a row
    int64 rounds;       // rows that a thread takes, one after another
    int64 x_stride, y_stride, dout_stride;
    int64 dy_is_partial;  // then it holds Real, not Dy
  };

  template <class T>
  static DEVICE Pack<T, HELD> load_row(const char* row, int packs) {
    const auto loaded = generate<LOADS>([&](int k) {
      const int pack = threadIdx.x + k * blockDim.x;
      return load<Pack<T, WIDTH>>(row + pack * sizeof(Pack<T, WIDTH>), pack < packs);
    });
    return bit_cast<Pack<T, HELD>>(loaded);
  }

  template <class T>
  static DEVICE void store_row(char* rows, int64 row, int packs, const Pack<Real, HELD>& values) {
    const auto rounded = bit_cast<Pack<Pack<T, WIDTH>, LOADS>>(convert_each<T>(values));
#pragma unroll
    for (int k = 0; k < LOADS; ++k) {
      const int pack = threadIdx.x + k * blockDim.x;
      if (pack < packs) store(rows + (row * packs + pack) * sizeof(Pack<T, WIDTH>), rounded.at[k]);
    }
  }

  static DEVICE void run(const Layout& layout, char* dx, char* dy, const char* x_rows,
                         const char* y_rows, const char* douts) {
    Pack<Y, HELD> y;
    if (ONE_Y) y = load_row<Y>(y_rows, layout.packs);
    Pack<Real, HELD> dy_total{};
    const int rounds = ONE_Y ? layout.rounds : 1;
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      const int64 row = (int64(blockIdx.x) * rounds + round) * blockDim.y + threadIdx.y;
      const int packs = row < layout.rows ? layout.packs : 0;
      const auto x = load_row<X>(x_rows + row * layout.x_stride, packs);
      if (!ONE_Y) y = load_row<Y>(y_rows + row * layout.y_stride, packs);
      const Real dout = convert<Real>(load<Dout>(douts + row * layout.dout_stride, packs > 0));
      const auto geometry = Geometry<Real>::of(add_across_x(Moments<Real>::of(x, y)));

      store_row<Dx>(dx, row, packs, generate<HELD>([&](int k) {
        return geometry.template gradient<false>(x.at[k], y.at[k], dout);
      }));
      const auto dy_row = generate<HELD>(
          [&](int k) { return geometry.template gradient<true>(x.at[k], y.at[k], dout); });
      if (ONE_Y) {
        dy_total = generate<HELD>([&](int k) { return dy_total.at[k] + dy_row.at[k]; });
      } else {
        store_row<Dy>(dy, row, packs, dy_row);
      }
    }
    if constexpr (ONE_Y) {
      add_across_y(dy_total);
      if (threadIdx.y != 0) return;
      if (layout.dy_is_partial) {
        store_row<Real>(dy, blockIdx.x, layout.packs, dy_total);
      } else {
        store_row<Dy>(dy, 0, layout.packs, dy_total);
      }
    }
  }
};
