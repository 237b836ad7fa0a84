// Splitting a product's first factor inside the kernel that multiplies, one line at a time. If that
// factor is far larger than the other, this saves writing its pieces out and reading them back.
//
// A span's largest entry is not known until its last line. So each line is scaled for the largest
// so far, and when that grows, the sums of the earlier lines shrink to match.
#include "runtime/hopper.cuh"
#include "templates/pieces.cuh"

// A number for each of a thread's two rows, which are the rows of its Sums.
using OfRows = Pack<float32, 2>;

// Stands for a LateSplit if the factor's lines are given.
struct NoSplit {
  static constexpr int AHEAD = 0;

  struct Layout {
    int64 unused;
  };

  DEVICE NoSplit(const Layout&, int, int64, int) {}
};

// A warp copies 16 rows of float32 elements into a tile's lines, a few lines ahead, and later
// replaces them with their pieces. The Source's op must leave each element as it is, or zero it
// because `keeps(note)` is false for its row or its term.
template <class Source>
struct LateSplit {
  using Op = typename Source::Op;
  using Layout = typename Source::Layout;
  static constexpr int ROWS = 16, TERMS = LINE_TERMS<2>, SPAN_LINES = SPAN / TERMS;
  static constexpr int AHEAD = 3;  // lines between the one that is split and the one that is copied
  static constexpr Extremes NONE = {0, ~0u};

  Source source;
  int top, lines;
  int64 term;                  // the first term of the next line to copy
  uint32 kept_rows;            // a bit for each row
  typename Op::TermNote note;  // of that line's term whose number is the lane's
  // Of the span's lines so far. `largest` is the whole row's, and the least is the lane's own.
  Pack<Extremes, 2> so_far = {NONE, NONE};

  // For so many `lines` of the rows from `top`, the first of which starts a span.
  template <class... Pointers>
  DEVICE LateSplit(const Layout& layout, int top, int64 first_line, int lines, Pointers... pointers)
      : source{layout, pointers...}, top(top), lines(lines), term(first_line * TERMS) {
    kept_rows = __ballot_sync(~0u, Op::keeps(source.row_note(top + lane() % ROWS)));
    note = source.term_note(term + lane());
  }

  // Splits `line` in the tile `own`, and starts to copy the line AHEAD of it into the tile `later`.
  // Call it for each line from -AHEAD on. `scales` has the Scale of each row for the line's span.
  // Returns what that span's earlier sums must be multiplied by.
  DEVICE OfRows advance(int line, char* own, char* later, char* scales) {
    const int in_tile = threadIdx.x / 32 * ROWS * LINE_BYTES;
    OfRows shrinkage = {1, 1};
    if (line >= 0 && line < lines) {
      wait_for_small_copies<AHEAD - 1>();
      shrinkage = split_line(own + in_tile);
      publish_shared_writes();
      if (line + 1 == lines || (line + 1) % SPAN_LINES == 0) end_span(scales);
    }
    if (line + AHEAD < lines) copy_line(__cvta_generic_to_shared(later + in_tile));
    end_batch_of_small_copies();
    return shrinkage;
  }

 private:
  static DEVICE int lane() { return threadIdx.x % 32; }

  // Where an element waits in the warp's rows. Words are swizzled, as those of pieces are.
  static DEVICE uint32 place(uint32 row, uint32 term) {
    return row * LINE_BYTES + (term * sizeof(float32) ^ row % 8 * 16);
  }

  // Each round copies 32 neighbouring elements: a row's terms, or two terms of all the rows.
  template <bool BY_COLUMN>
  DEVICE void copy_in_rounds(uint32 rows, uint32 kept_terms) const {
    const int row = BY_COLUMN ? lane() % ROWS : 0, first = BY_COLUMN ? lane() / ROWS : lane();
    const bool is_kept = (BY_COLUMN ? kept_rows : kept_terms) >> lane() & 1;
    const uint32 kept = !is_kept ? 0 : BY_COLUMN ? kept_terms >> first : kept_rows;
    const int64 step = BY_COLUMN ? 2 * source.layout.term_stride : source.layout.row_stride;
    const char* from = source.address(top + row, term + first);
    const uint32 to = rows + place(row, first);
#pragma unroll
    for (int k = 0; k < ROWS; ++k, from += step) {
      if constexpr (BY_COLUMN) {
        start_small_copy(to ^ place(0, 2 * k), from, kept & 1 << 2 * k);
      } else {
        start_small_copy((to ^ place(k, 0) % LINE_BYTES) + k * LINE_BYTES, from, kept & 1 << k);
      }
    }
  }

  // Starts to copy the next line to the shared address `rows`. What is not kept becomes zeros.
  DEVICE void copy_line(uint32 rows) {
    const uint32 kept_terms = __ballot_sync(~0u, Op::keeps(note));
    note = source.term_note(term + TERMS + lane());
    source.layout.row_stride == sizeof(float32) ? copy_in_rounds<true>(rows, kept_terms)
                                                : copy_in_rounds<false>(rows, kept_terms);
    term += TERMS;
  }

  DEVICE OfRows split_line(char* rows) {
    const auto row = [](int i) { return lane() / 4 + 8 * i; };
    __syncwarp();
    const auto entries = generate<2>([&](int i) {
      return bit_cast<Pack<float32, 8>>(generate<2>([&](int half) {
        return load<Pack<float32, 4>>(rows + place(row(i), lane() % 4 * 8 + half * 4));
      }));
    });
    const auto before = so_far;
    so_far = generate<2>([&](int i) {
      return before.at[i] +
             sum(generate<8>([&](int k) { return Extremes::of(entries.at[i].at[k]); }));
    });
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
#pragma unroll
      for (Extremes& own : so_far.at)
        own.largest = max(own.largest, from_partner(own.largest, bit));
    }
    __syncwarp();  // every lane must have read its entries before any is overwritten
    return generate<2>([&](int i) {
      const int power = so_far.at[i].power();
      write_pieces<2>(rows + row(i) * LINE_BYTES, row(i), lane() % 4, entries.at[i], power);
      return power_of_two<float32>(max(before.at[i].power() - power, Extremes::LEAST_POWER));
    });
  }

  DEVICE void end_span(char* scales) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = top + lane() / 4 + 8 * i;
      const Scale scale = add_within_warp(so_far.at[i], 4).scale(source.multiplier(row));
      if (row < source.layout.rows && lane() % 4 == 0) store(scales + row * sizeof(Scale), scale);
    }
    so_far = {NONE, NONE};
  }
};
