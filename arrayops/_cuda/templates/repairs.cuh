// Working out again, in float64, the few sums that faint entries may have spoiled.
//
// The scales give a bound on what a sum can have lost to faint entries (see pieces.cuh). The
// accuracy rule allows an error relative to the sum of the terms' magnitudes, which is at least the
// sum's own magnitude. So a sum needs no repair if the bound is within a few eps of the sum.
#include "templates/pieces.cuh"

// A block checks one tile, and each warp checks 32 x 32 sums at a time. If a sum is in doubt, the
// warp recomputes the patch of DOWN x ACROSS sums that holds it.
template <class A, class B, class Out, int PIECES>
struct Repair {
  static constexpr int DOWN = 4, ACROSS = 8;
  // A term with a faint entry is off by about 2**-21 times the product of its two scales, or 2**-10
  // times if there are no tails. That error is 4 eps of SAFE_TERM times the product of the scales.
  static constexpr float SAFE_TERM = PIECES == 2 ? 1 : TAIL_SCALE;

  struct Layout {
    typename Results<Out>::Layout results;
    typename A::Layout a;
    typename B::Layout b;
    int64 tiles_across;
  };

  // `peak` is a row's largest scale, and `faint` sums the scales of its spans with faint entries.
  struct Bounds {
    float32 peak, faint;
  };

  static DEVICE Bounds find_bounds(const char* scales, int64 rows, int64 terms, int64 row) {
    Bounds bounds{};
#pragma unroll 8
    for (int64 span = 0; span * SPAN < terms; ++span) {
      const auto scale = load<Scale>(scales + (span * rows + row) * sizeof(Scale), row < rows);
      bounds.peak =
          bit_cast<float32>(max(bit_cast<uint32>(bounds.peak), bit_cast<uint32>(scale.size())));
      if (scale.has_faint()) bounds.faint = bounds.faint + scale.size();
    }
    return bounds;
  }

  // Checks 32 sums down a column. Bit i of the result is set if the sum in row top + i is in doubt.
  static DEVICE uint32 find_doubts(const Results<Out>& results, int64 top, int64 column,
                                   const Bounds* of_rows, Bounds own, int64 terms) {
    const float32 safe = convert<float32>(min(terms, int64(SPAN))) * float32{SAFE_TERM};
    const auto sums = generate<32>([&](int i) {
      return load<Out>(results.address(top + i, column), results.has(top + i, column));
    });
    uint32 doubts = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float32 least = (of_rows[i].faint * own.peak + of_rows[i].peak * own.faint) * safe;
      doubts |= uint32(fabs(plain(convert<float32>(sums.at[i]))) < plain(least)) << i;
    }
    return doubts;
  }

  // Recomputes one patch. The lanes share out the terms, and then each lane writes one sum.
  static DEVICE void redo(const Results<Out>& results, const A& a, const B& b, int64 top,
                          int64 left) {
    const int lane = threadIdx.x % 32;
    Pack<float64, DOWN * ACROSS> sums{};
#pragma unroll 1
    for (int64 term = lane; term < a.layout.terms; term += 32) {
      const auto of_a = generate<DOWN>([&](int i) { return a.entry(top + i, term); });
      const auto of_b = generate<ACROSS>([&](int j) { return b.entry(left + j, term); });
      const auto wide_a = convert_each<float64>(of_a);
      const auto wide_b = convert_each<float64>(of_b);
      sums = generate<DOWN * ACROSS>([&](int k) {
        return multiply_add(wide_a.at[k / ACROSS], wide_b.at[k % ACROSS], sums.at[k]);
      });
    }
    float64 own = 0;
#pragma unroll
    for (int k = 0; k < DOWN * ACROSS; ++k) {
      const float64 total = add_within_warp(sums.at[k], 32);
      if (k == lane) own = total;
    }
    const int64 row = top + lane / ACROSS, column = left + lane % ACROSS;
    if (!results.has(row, column)) return;
    own *= convert<float64>(a.multiplier(row)) * convert<float64>(b.multiplier(column));
    results.write(row, column, own);
  }

  static DEVICE void run(const Layout& layout, char* out, const char* a_scales,
                         const char* b_scales, const char* a_elements, const char* a_row_notes,
                         const char* a_term_notes, const char* b_elements, const char* b_row_notes,
                         const char* b_term_notes) {
    const Results<Out> results = {layout.results, out};
    const A a = {layout.a, a_elements, a_row_notes, a_term_notes};
    const B b = {layout.b, b_elements, b_row_notes, b_term_notes};
    const int64 terms = layout.a.terms;
    const int64 top = int64(blockIdx.x / uint32(layout.tiles_across)) * TILE;
    const int64 left = int64(blockIdx.x % uint32(layout.tiles_across)) * TILE;

    __shared__ Bounds bounds[2 * TILE];  // for the tile's rows, and then for its columns
    static_assert(2 * TILE == BLOCK_THREADS);
    const Bounds own = threadIdx.x < TILE
                           ? find_bounds(a_scales, layout.a.rows, terms, top + threadIdx.x)
                           : find_bounds(b_scales, layout.b.rows, terms, left + threadIdx.x - TILE);
    bounds[threadIdx.x] = own;
    if (!__syncthreads_or(!is_zero(own.faint))) return;

    const int lane = threadIdx.x % 32, j = threadIdx.x % TILE - lane;
#pragma unroll 1
    for (int i = threadIdx.x / TILE * 32; i < TILE; i += 2 * 32) {
      const uint32 doubts = find_doubts(results, top + i, left + j + lane, bounds + i,
                                        bounds[TILE + j + lane], terms);
      __syncwarp();  // every lane must have read its sums before `redo` overwrites any
#pragma unroll 1
      for (int down = 0; down < 32; down += DOWN) {
        const uint32 lanes = __ballot_sync(~0u, (doubts >> down) % (1 << DOWN));
#pragma unroll 1
        for (int across = 0; across < 32; across += ACROSS) {
          if ((lanes >> across) % (1 << ACROSS))
            redo(results, a, b, top + i + down, left + j + across);
        }
      }
    }
  }
};
