// The steps of the cosine matrix and its gradient that go over every pair.
#include "units.cu"

struct ClipToOne {
  template <class Real>
  static DEVICE Real apply(Real cosine, const Divisor<Real>&, const Divisor<Real>&) {
    return clip_to_one(cosine);
  }
};

// A pair with a zero vector counts for nothing, whatever `dout` holds.
struct Weight {
  template <class Real>
  static DEVICE Real apply(Real dout, const Divisor<Real>& x, const Divisor<Real>& y) {
    return is_zero(x.scale) || is_zero(y.scale) ? Real{} : dout;
  }
};

// threadIdx.x runs along a row of the matrix, and each thread takes UNROLL rows.
template <class Op, class Real, class In, class Out, int UNROLL>
struct MapPairs {
  struct Layout {
    int64 rows, columns;
    int64 tiles;  // blocks to a row
    int64 in_strides[2], out_strides[2];
  };

  static DEVICE void run(const Layout& layout, char* out, const char* in, const char* x_divisors,
                         const char* y_divisors) {
    const uint32 group = blockIdx.x / uint32(layout.tiles);
    const int64 column =
        int64(blockIdx.x - group * uint32(layout.tiles)) * blockDim.x + threadIdx.x;
    if (column >= layout.columns) return;
    const auto row = [&](int k) { return (int64(group) * UNROLL + k) * blockDim.y + threadIdx.y; };
    in += column * layout.in_strides[1];
    out += column * layout.out_strides[1];
    const auto y = load<Divisor<Real>>(y_divisors + column * sizeof(Divisor<Real>));
    const auto results = generate<UNROLL>([&](int k) {
      const bool present = row(k) < layout.rows;
      const auto x = load<Divisor<Real>>(x_divisors + row(k) * sizeof(Divisor<Real>), present);
      return Op::apply(convert<Real>(load<In>(in + row(k) * layout.in_strides[0], present)), x, y);
    });
#pragma unroll
    for (int k = 0; k < UNROLL; ++k) {
      if (row(k) < layout.rows)
        store(out + row(k) * layout.out_strides[0], convert<Out>(results.at[k]));
    }
  }
};
