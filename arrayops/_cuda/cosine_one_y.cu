// Both cosine gradients at once, for contiguous rows against a single y.
#include "cosine.cu"
#include "templates/sum.cuh"

enum RowLength {
  SHORT,  // like WHOLE, but so short that dx is written through store_short_row
  WHOLE,  // a row fits in its lanes' registers, so it is read once
  LONG    // a row doesn't fit: its Geometry is given, and a block takes a strip of the columns
};

enum Masking {
  UNMASKED,
  MASKED_ROWS,  // the mask has one entry for each row
  MASKED_ELEMENTS
};

// Each lane (threadIdx.x) holds LOADS packs of WIDTH elements; LANES is as in lanes.cuh. A thread
// takes several rows in turn, and each block writes the sum of its rows' dy as one row of `dy`.
// Where the mask is false, dx is set to 0, or with KEEPS is left as it is.
template <class Real, class X, class Y, class Dout, class Dx, class Dy, int WIDTH, int LOADS,
          int LANES, RowLength LENGTH, Masking MASKING, bool KEEPS>
struct CosineOneYGradients {
  static constexpr int HELD = WIDTH * LOADS;
  using Held = Pack<Real, HELD>;

  struct Layout {
    int64 rows, packs;  // `packs` is per row
    int64 strips;       // blocks per row
    int64 rounds;       // rows per thread
    int64 x_stride, mask_stride, dout_stride;
    int64 dy_is_partial;  // if set, `dy` gets partial sums of type Real, not the result of type Dy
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

  // Prefetches a later row into L2, which keeps the memory busy at no cost in registers.
  template <class T>
  static DEVICE void prefetch_row(const char* row, Strip strip) {
#if __CUDA_ARCH__ < 1200  // NVRTC 12.9 crashes on the prefetch when compiling for sm_120
    constexpr int PACK = sizeof(Pack<T, WIDTH>), SECTOR = 32;
#pragma unroll
    for (int k = 0; k < (LOADS * PACK + SECTOR - 1) / SECTOR; ++k) {
      const int offset = (k * x_lanes<LANES>() + threadIdx.x) * SECTOR;
      if (offset < strip.packs * PACK)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + strip.first * PACK + offset));
    }
#endif
  }

  template <class T, class Values>
  static DEVICE void store_packs(char* row, int packs, const Values& values) {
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

  // Every thread of the warp must call this, even one whose row is past the last.
  template <class T, class Values>
  static DEVICE void store_row(const Layout& layout, char* rows, int64 row, Strip strip,
                               const Values& values) {
    if constexpr (LENGTH == SHORT) {
      store_short_row<LANES>(address_of<T>(layout, rows, row, strip), strip.packs,
                             layout.rows - row,
                             bit_cast<Pack<Pack<T, WIDTH>, LOADS>>(convert_each<T>(values)));
    } else if (row < layout.rows) {
      store_packs<T>(address_of<T>(layout, rows, row, strip), strip.packs, values);
    }
  }

  struct Row {
    Pack<X, HELD> x;
    Pack<bool, MASKING == MASKED_ELEMENTS ? HELD : 1> keep;
    Dout dout;
    Geometry<Real> geometry;
  };

  // Whether there are enough registers to load the next row while this one is worked on.
  static constexpr bool READS_AHEAD = sizeof(Pack<X, HELD>) <= 64;

  // Without a mask, y has the same length for every row, so it is made a unit vector just once.
  struct WholeY {
    Length<Real> length;
    Held unit;
    // The divisors of dy before and after the sum over rows. y's length goes before if it is above
    // 1, and otherwise after, so that the sum is in range if the result is. The other is 1.
    Length<Real> before, after;

    static DEVICE WholeY of(const Pack<Y, HELD>& y, const char* geometries) {
      const auto length =
          LENGTH == LONG
              ? load<Geometry<Real>>(geometries).y
              : Length<Real>::of(add_across_x<LANES>(Squares<Real>::of(scaled<Real>(y))));
      const bool is_long = plain(length.template divide<Y>(Real{1})) < 1;
      const Length<Real> one = {Real{1}, Real{1}};
      return {length, generate<HELD>([&](int k) { return length.unit(y.at[k]); }),
              is_long ? length : one, is_long ? one : length};
    }

    DEVICE Geometry<Real> geometry_with(const Pack<X, HELD>& x) const {
      const auto own = QuickMoments<Real>::of(x, unit);
      const auto sums = add_across_x<LANES>(Pack<Real, 2>{{own.x.total, own.xy}});
      const QuickMoments<Real> quick = {{sums.at[0]}, {Real{1}}, sums.at[1]};
      const bool is_unsafe = can_be_unsafe<X> && any_across_x<LANES>(!quick.x.is_safe());
      return Geometry<Real>::of(is_unsafe ? add_across_x<LANES>(Moments<Real>::of(x, unit))
                                          : quick.as_careful());
    }

    // Returns the row's dx, and adds its dy to the total.
    DEVICE Held gradients(const Row& row, const Pack<Dx, HELD>&, Held& dy_total) const {
      auto geometry = LENGTH == LONG ? row.geometry : geometry_with(row.x);
      geometry.y = length;
      const Real weight = geometry.weight(row.dout), y_weight = before.template divide<Y>(weight);
      return generate<HELD>([&](int k) {
        const Real x_unit = geometry.x.unit(row.x.at[k]);
        dy_total.at[k] =
            multiply_add(geometry.across(unit.at[k], x_unit), y_weight, dy_total.at[k]);
        return geometry.x.template divide<X>(geometry.across(x_unit, unit.at[k]) * weight);
      });
    }

    DEVICE Held finish(const Held& dy_total) const {
      return generate<HELD>([&](int k) { return after.template divide<Y>(dy_total.at[k]); });
    }
  };

  // With a mask, each row sees only its own unmasked part of y, so y's length varies by row.
  struct MaskedY {
    Pack<Y, HELD> whole;

    static DEVICE MaskedY of(const Pack<Y, HELD>& y, const char*) { return {y}; }

    static DEVICE Geometry<Real> geometry_of(const Pack<X, HELD>& x, const Pack<Y, HELD>& y) {
      const auto quick = add_across_x<LANES>(QuickMoments<Real>::of(x, y));
      const bool is_unsafe =
          (can_be_unsafe<X> || can_be_unsafe<Y>) && any_across_x<LANES>(!quick.is_safe());
      return Geometry<Real>::of(is_unsafe ? add_across_x<LANES>(Moments<Real>::of(x, y))
                                          : quick.as_careful());
    }

    DEVICE auto gradients(const Row& row, const Pack<Dx, HELD>& held, Held& dy_total) const {
      const auto keep = generate<HELD>([&](int k) { return row.keep.at[k % sizeof(row.keep)]; });
      const auto x = zero_unless(keep, row.x);
      const auto y = zero_unless(keep, whole);
      const auto geometry = LENGTH == LONG ? row.geometry : geometry_of(x, y);
      return generate<HELD>([&](int k) {
        const Real dx = geometry.template gradient<false>(x.at[k], y.at[k], row.dout);
        const Real dy = geometry.template gradient<true>(x.at[k], y.at[k], row.dout);
        const Dx rounded = convert<Dx>(dx);
        dy_total.at[k] = dy_total.at[k] + (keep.at[k] ? dy : Real{});
        return keep.at[k] ? rounded : held.at[k];
      });
    }

    DEVICE Held finish(const Held& dy_total) const { return dy_total; }
  };

  static DEVICE auto load_mask(const char* row, Strip strip, bool present) {
    if constexpr (MASKING == MASKED_ELEMENTS) {
      return load_row<bool>(row, strip, present);
    } else {
      return load<Pack<bool, 1>>(row, present && MASKING == MASKED_ROWS);
    }
  }

  static DEVICE void run(const Layout& layout, char* dy, char* dx, const char* x_rows,
                         const char* y_row, const char* douts, const char* geometries,
                         const char* mask_rows) {
    const uint32 group = LENGTH == LONG ? blockIdx.x / uint32(layout.strips) : blockIdx.x;
    Strip strip = {0, int(layout.packs)};
    if (LENGTH == LONG) {
      const int64 most = x_lanes<LANES>() * LOADS;
      strip.first = (blockIdx.x - group * uint32(layout.strips)) * most;
      strip.packs = min(layout.packs - strip.first, most);
    }
    const int rounds = layout.rounds;
    int64 index = int64(group) * rounds * blockDim.y + threadIdx.y;
    const auto load_round = [&](int64 row, bool wanted) {
      const bool present = wanted && row < layout.rows;
      return Row{load_row<X>(x_rows + row * layout.x_stride, strip, present),
                 load_mask(mask_rows + row * layout.mask_stride, strip, present),
                 load<Dout>(douts + row * layout.dout_stride, present),
                 load<Geometry<Real>>(geometries + row * sizeof(Geometry<Real>),
                                      present && LENGTH == LONG)};
    };
    Row next = load_round(index, true);
    using OneY = Either<MASKING == UNMASKED, WholeY, MaskedY>;
    const auto y = OneY::of(load_row<Y>(y_row, strip, true), geometries);

    Held dy_total{};
#pragma unroll 1
    for (int round = 1; round <= rounds; ++round, index += blockDim.y) {
      const Row row = next;
      const auto held = load_row<Dx>(address_of<Dx>(layout, dx, index, Strip{}), strip,
                                     KEEPS && index < layout.rows);
      if (READS_AHEAD) next = load_round(index + blockDim.y, round < rounds);
      const int64 wanted = index + (1 + READS_AHEAD) * blockDim.y;
      if (round + READS_AHEAD < rounds && wanted < layout.rows) {
        prefetch_row<X>(x_rows + wanted * layout.x_stride, strip);
        if (MASKING == MASKED_ELEMENTS) {
          prefetch_row<bool>(mask_rows + wanted * layout.mask_stride, strip);
        }
        if (KEEPS) prefetch_row<Dx>(address_of<Dx>(layout, dx, wanted, Strip{}), strip);
      }
      store_row<Dx>(layout, dx, index, strip, y.gradients(row, held, dy_total));
      if (!READS_AHEAD) next = load_round(index + blockDim.y, round < rounds);
    }

    dy_total = add_across_y(y.finish(dy_total));
    if (threadIdx.y != 0) return;
    if (layout.dy_is_partial) {
      store_packs<Real>(address_of<Real>(layout, dy, group, strip), strip.packs, dy_total);
    } else {
      store_packs<Dy>(address_of<Dy>(layout, dy, 0, strip), strip.packs, dy_total);
    }
  }
};
