// Both cosine gradients at once, for contiguous rows in pairs or against a single y.
#include "cosine.cu"
#include "sums.cu"

enum RowLength {
  SHORT,  // a row has too few lanes for their stores to fill a sector, so a warp stores together
  WHOLE,  // a row fits in its lanes' registers, so it is read once
  LONG    // it doesn't: its Geometry is given, and a block takes a strip of the columns
};

// Each lane (threadIdx.x) holds LOADS packs of WIDTH elements; LANES is as in lanes.cuh.
// With ONE_Y a thread takes several rows in turn, and each block writes the sum of its rows' dy as
// one row of `dy`.
template <class Real, class X, class Y, class Dout, class Dx, class Dy, int WIDTH, int LOADS,
          int LANES, bool ONE_Y, RowLength LENGTH>
struct CosineRowGradients {
  static constexpr int HELD = WIDTH * LOADS;
  static constexpr bool SCALED = can_be_unsafe<X> || can_be_unsafe<Y>;
  using Held = Pack<Real, HELD>;

  struct Layout {
    int64 rows, packs;  // `packs` to a row
    int64 strips;       // blocks to a row
    int64 rounds;       // rows that a thread takes
    int64 x_stride, y_stride, dout_stride;
    int64 dy_is_partial;  // then it holds Real, not Dy
  };

  struct Strip {
    int64 first;
    int packs;
  };

  template <class T>
  static DEVICE Pack<T, HELD> load_row(const char* row, Strip strip, bool present) {
    const char* next = row + (strip.first + threadIdx.x) * sizeof(Pack<T, WIDTH>);
    return bit_cast<Pack<T, HELD>>(generate<LOADS>([&](int k) {
      const int ahead = k * x_lanes<LANES>();
      return load<Pack<T, WIDTH>>(next + ahead * int(sizeof(Pack<T, WIDTH>)),
                                  present && ahead + int(threadIdx.x) < strip.packs);
    }));
  }

  // Keeps the memory busy while a row is worked on, at no cost in registers.
  static DEVICE void prefetch_row(const char* row, Strip strip) {
    constexpr int PACK = sizeof(Pack<X, WIDTH>), SECTOR = 32;
#pragma unroll
    for (int k = 0; k < (LOADS * PACK + SECTOR - 1) / SECTOR; ++k) {
      const int offset = (k * x_lanes<LANES>() + threadIdx.x) * SECTOR;
      if (offset < strip.packs * PACK)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + strip.first * PACK + offset));
    }
  }

  template <class T>
  static DEVICE void store_packs(char* row, int packs, const Held& values) {
    const auto rounded = bit_cast<Pack<Pack<T, WIDTH>, LOADS>>(convert_each<T>(values));
#pragma unroll
    for (int k = 0; k < LOADS; ++k) {
      const int pack = threadIdx.x + k * x_lanes<LANES>();
      if (pack < packs) store(row + pack * int(sizeof(Pack<T, WIDTH>)), rounded.at[k]);
    }
  }

  template <class T>
  static DEVICE char* address_of(const Layout& layout, char* rows, int64 row, Strip strip) {
    return rows + (row * layout.packs + strip.first) * sizeof(Pack<T, WIDTH>);
  }

  // Every thread of the warp must call, also for a row past the last.
  template <class T>
  static DEVICE void store_row(const Layout& layout, char* rows, int64 row, Strip strip,
                               const Held& values) {
    if constexpr (LENGTH == SHORT) {
      using Item = Word<Pack<T, WIDTH>>;
      __shared__ Item of_block[BLOCK_THREADS * LOADS];
      const int thread = threadIdx.y * x_lanes<LANES>() + threadIdx.x, in_warp = thread % 32;
      const int rows_before = in_warp / LANES;
      Item* of_warp = of_block + (thread - in_warp) * LOADS;
      store_packs<T>(reinterpret_cast<char*>(of_warp + rows_before * strip.packs), strip.packs,
                     values);
      __syncwarp();
      const int64 first_row = row - rows_before;
      const int items = min(layout.rows - first_row, int64(32 / LANES)) * strip.packs;
      Item* out = reinterpret_cast<Item*>(address_of<T>(layout, rows, first_row, strip));
#pragma unroll
      for (int k = in_warp; k < in_warp + 32 * LOADS; k += 32) {
        if (k < items) out[k] = of_warp[k];
      }
      __syncwarp();
    } else if (row < layout.rows) {
      store_packs<T>(address_of<T>(layout, rows, row, strip), strip.packs, values);
    }
  }

  struct Row {
    Pack<X, HELD> x;
    Dout dout;
    Geometry<Real> geometry;
  };

  static DEVICE Geometry<Real> geometry_of(const Row& row, const Pack<Y, HELD>& y) {
    if constexpr (LENGTH == LONG) {
      return row.geometry;
    } else {
      const auto quick = add_across_x<LANES>(QuickMoments<Real>::of(row.x, y));
      const bool is_unsafe = SCALED && any_across_x<LANES>(!quick.is_safe());
      return Geometry<Real>::of(is_unsafe ? add_across_x<LANES>(Moments<Real>::of(row.x, y))
                                          : quick.as_careful());
    }
  }

  template <bool FOR_Y>
  static DEVICE Held gradient(const Geometry<Real>& geometry, const Row& row,
                              const Pack<Y, HELD>& y) {
    return generate<HELD>([&](int k) {
      return geometry.template gradient<FOR_Y, SCALED>(row.x.at[k], y.at[k],
                                                       convert<Real>(row.dout));
    });
  }

  static DEVICE void run(const Layout& layout, char* dy, char* dx, const char* x_rows,
                         const char* y_rows, const char* douts, const char* geometries) {
    const uint32 group = LENGTH == LONG ? blockIdx.x / uint32(layout.strips) : blockIdx.x;
    Strip strip = {0, int(layout.packs)};
    if (LENGTH == LONG) {
      const int64 most = x_lanes<LANES>() * LOADS;
      strip.first = (blockIdx.x - group * uint32(layout.strips)) * most;
      strip.packs = min(layout.packs - strip.first, most);
    }
    const int rounds = ONE_Y ? layout.rounds : 1;
    int64 index = int64(group) * rounds * blockDim.y + threadIdx.y;
    const auto y =
        load_row<Y>(y_rows + index * layout.y_stride, strip, ONE_Y || index < layout.rows);
    Held dy_total{};
#pragma unroll 1
    for (int round = 1; round <= rounds; ++round, index += blockDim.y) {
      const bool present = index < layout.rows;
      const char* x_row = x_rows + index * layout.x_stride;
      const Row row = {load_row<X>(x_row, strip, present),
                       load<Dout>(douts + index * layout.dout_stride, present),
                       load<Geometry<Real>>(geometries + index * sizeof(Geometry<Real>),
                                            present && LENGTH == LONG)};
      if (round < rounds && index + blockDim.y < layout.rows) {
        prefetch_row(x_row + blockDim.y * layout.x_stride, strip);
      }
      const auto geometry = geometry_of(row, y);
      store_row<Dx>(layout, dx, index, strip, gradient<false>(geometry, row, y));
      if constexpr (ONE_Y) {
        dy_total = dy_total + gradient<true>(geometry, row, y);
      } else {
        store_row<Dy>(layout, dy, index, strip, gradient<true>(geometry, row, y));
      }
    }

    if constexpr (ONE_Y) {
      dy_total = add_across_y(dy_total);
      if (threadIdx.y != 0) return;
      if (layout.dy_is_partial) {
        store_packs<Real>(address_of<Real>(layout, dy, group, strip), strip.packs, dy_total);
      } else {
        store_packs<Dy>(address_of<Dy>(layout, dy, 0, strip), strip.packs, dy_total);
      }
    }
  }
};
