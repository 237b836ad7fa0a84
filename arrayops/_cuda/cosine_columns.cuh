// Both cosine gradients at once, for pairs that lie side by side in memory.
#include "cosine.cu"

// `Pass` is a Reduce over COLUMNS to each pair's Geometry, whose inputs are x, y, dout, dx and dy.
// If that is GIVEN, it is read from the pass's output. Otherwise the columns are short: a block
// reduces them itself, and reads them again while they are still in the cache.
template <class Pass, bool GIVEN>
struct CosineColumnGradients;

template <bool GIVEN, class Op, int BYTES, int WIDTH, int UNROLL, int RANK, class X, class Y,
          class Dout, class Dx, class Dy>
struct CosineColumnGradients<
    Reduce<Op, BYTES, COLUMNS, WIDTH, UNROLL, WIDTH, 0, false, RANK, X, Y, Dout, Dx, Dy>, GIVEN> {
  using Pass = Reduce<Op, BYTES, COLUMNS, WIDTH, UNROLL, WIDTH, 0, false, RANK, X, Y, Dout, Dx, Dy>;
  using Layout = typename Pass::Layout;
  using Geometries = Pack<typename Op::Result, WIDTH>;
  using Real = decltype(Op::Result::cosine);

  template <class Out, bool FOR_Y, class Xs, class Ys, class Douts>
  static DEVICE void write(char* out, const Geometries& geometries, const Xs& x, const Ys& y,
                           const Douts& dout) {
    store_once(
        out, generate<WIDTH>([&](int k) {
          return convert<typename Out::Element>(geometries.at[k].template gradient<FOR_Y, true>(
              x.at[k % X::width], y.at[k % Y::width], dout.at[k % Dout::width]));
        }));
  }

  static DEVICE void run(const Layout& layout, char* given, char* x, char* y, char* dout, char* dx,
                         char* dy) {
    const auto work = Pass::find_work(layout, given, x, y, dout, dx, dy);
    const bool has_work = work.steps > 0;
    Geometries geometries;
    if constexpr (GIVEN) {
      geometries = generate<WIDTH>([&](int k) {
        return load<typename Op::Result>(given + k * layout.result_stride[Pass::OUT], has_work);
      });
    } else {
      __shared__ Geometries of_slot[BLOCK_THREADS];
      const auto moments = Pass::add_up(layout, work, x, y, dout, dx, dy);
      if (work.lane == 0) {
        of_slot[threadIdx.x] = generate<WIDTH>([&](int k) { return Op::finish(moments.at[k]); });
      }
      __syncthreads();
      geometries = of_slot[threadIdx.x];
    }
    const auto douts =
        convert_each<Real>(load<typename Pass::template Loaded<Dout>>(dout, has_work));

    Pass::go_to_first_step(layout, work, x, y, dout, dx, dy);
#pragma unroll 1
    for (int left = work.steps - work.lane; left > 0; left -= work.lanes * UNROLL) {
      const auto xs = Pass::template load_batch<X>(layout, work, x, left);
      const auto ys = Pass::template load_batch<Y>(layout, work, y, left);
#pragma unroll
      for (int step = 0; step < UNROLL; ++step) {
        if (step * work.lanes >= left) break;
        write<Dx, false>(dx, geometries, xs.at[step].at[0], ys.at[step].at[0], douts);
        write<Dy, true>(dy, geometries, xs.at[step].at[0], ys.at[step].at[0], douts);
        dx += layout.load_stride[Dx::index];
        dy += layout.load_stride[Dy::index];
      }
    }
  }
};
