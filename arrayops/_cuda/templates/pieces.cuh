// Splitting float32 entries into the float16 pieces that tensor cores multiply.
//
// A row is cut into spans of SPAN terms. Each span is scaled by a power of two that brings its
// largest entry just under 2**15. An entry's head is then its nearest float16, and its tail is the
// remainder times TAIL_SCALE. Together they hold the entry to within an eps. Half types need only
// the head (PIECES is 1). An entry whose head is subnormal is "faint": it may lose digits, and
// repairs.cuh makes up for that.
#include "templates/factors.cuh"
#include "templates/lanes.cuh"
#include "templates/scaling.cuh"

enum { TILE = 128 };  // rows of each factor that a block multiplies, or repairs
constexpr int SPAN = 512;
constexpr float TAIL_SCALE = 2048;

// A line holds the heads of LINE_TERMS terms of one row, followed by their tails if there are any.
// The first lines of all the rows come first in memory, then the second lines, and so on. The 8
// words of a line are swizzled for the tensor cores: word w of row r lies at w ^ (r % 8).
constexpr int LINE_BYTES = 128;
template <int PIECES>
constexpr int LINE_TERMS = LINE_BYTES / sizeof(float16) / PIECES;

// What a span's pieces must be multiplied by, to undo their scaling and apply the row's multiplier.
// Like lines, the first scales of all the rows come first in memory.
struct Scale {
  uint32 bits;  // a float32, whose sign bit is set if the span has faint entries

  static DEVICE Scale of(float32 size, bool has_faint) {
    return {(bit_cast<uint32>(size) & 0x7fffffff) | uint32(has_faint) << 31};
  }
  DEVICE float32 size() const { return bit_cast<float32>(bits & 0x7fffffff); }
  DEVICE bool has_faint() const { return bits >> 31; }
};

// The largest magnitude and the least nonzero one, as float32 bits. The least is stored minus 1, so
// that a zero wraps round and is never the minimum.
struct Extremes {
  static constexpr int TOP = 14, BOTTOM = -14;  // the range of exponents of heads that aren't faint
  static constexpr int LEAST_POWER = 1 - BIAS<float32>;
  uint32 largest, below_least;

  static DEVICE Extremes of(float32 entry) {
    const uint32 magnitude = bit_cast<uint32>(entry) & 0x7fffffff;
    return {magnitude, magnitude - 1};
  }

  DEVICE Extremes operator+(Extremes other) const {
    return {max(largest, other.largest), min(below_least, other.below_least)};
  }

  // The entries are divided by 2 to this power before they are split.
  DEVICE int power() const { return max(int(largest >> 23) - BIAS<float32> - TOP, LEAST_POWER); }

  DEVICE Scale scale(float32 multiplier) const {
    const float32 size = power_of_two<float32>(power());
    const bool has_faint = below_least < bit_cast<uint32>(size * power_of_two<float32>(BOTTOM));
    return Scale::of((largest ? size : float32{}) * multiplier, has_faint);
  }
};

// Writes the pieces of 8 entries into a line of `row`. Their heads go to word number `word`.
template <int PIECES>
DEVICE void write_pieces(char* line, int row, int word, const Pack<float32, 8>& entries,
                         int power) {
  const auto place = [&](int word) { return line + (word ^ row % 8) * 16; };
  const float32 scale = power_of_two<float32>(-power);
  const auto scaled = generate<8>([&](int k) { return entries.at[k] * scale; });
  const auto heads = convert_each<float16>(scaled);
  store(place(word), heads);
  if constexpr (PIECES == 2) {
    const auto tails = generate<8>([&](int k) {
      return convert<float16>((scaled.at[k] - widen(heads.at[k])) * float32{TAIL_SCALE});
    });
    store(place(word + 4), tails);
  }
}

// Splits a Factor into lines and scales. A block takes one span of 16 rows. A warp takes 8 rows,
// with 4 lanes each, so that its loads fill whole sectors in a row-major or a column-major array.
template <class Source, int PIECES>
struct Split {
  static constexpr int ROWS = 16, WARPS_TO_A_ROW = 4, GAP = WARPS_TO_A_ROW * 32, PACKS = SPAN / GAP;
  static constexpr int TERMS = LINE_TERMS<PIECES>;

  struct Layout {
    typename Source::Layout source;
    int64 groups;               // blocks per span
    int64 lines_at, scales_at;  // byte offsets in the scratch memory
  };

  // Returns the thread's packs of entries. The first starts at term `in_span` of the span.
  static DEVICE auto read(const Source& source, int64 row, int64 span, int in_span) {
    using Op = typename Source::Op;
    const auto elements = source.template packs<PACKS>(row, span * SPAN + in_span, GAP);
    const auto row_note = source.row_note(row);
    __shared__ typename Op::TermNote notes[SPAN];
    if constexpr (!same<typename Op::TermNote, NoNote>) {
#pragma unroll
      for (int k = 0; k < SPAN; k += BLOCK_THREADS)
        notes[k + threadIdx.x] = source.term_note(span * SPAN + k + threadIdx.x);
      __syncthreads();
    }
    return generate<PACKS>([&](int n) {
      return generate<8>([&](int k) {
        return Op::entry(convert<float32>(elements.at[n].at[k]), row_note,
                         notes[in_span + n * GAP + k]);
      });
    });
  }

  static DEVICE Extremes across_row(Extremes own, int row, int warp_in_row) {
    __shared__ Pack<Extremes, WARPS_TO_A_ROW> of_row[ROWS];
    own = add_within_warp(own, 4);
    if (threadIdx.x % 4 == 0) of_row[row].at[warp_in_row] = own;
    __syncthreads();
    return sum(of_row[row]);
  }

  template <class... Pointers>
  static DEVICE void run(const Layout& layout, uint32 block, char* scratch, Pointers... pointers) {
    const Source source = {layout.source, pointers...};
    char *lines = scratch + layout.lines_at, *scales = scratch + layout.scales_at;
    const int64 rows = layout.source.rows, span = block / uint32(layout.groups);
    const int own_row = threadIdx.x / 4 % ROWS, warp_in_row = threadIdx.x / (4 * ROWS);
    const int64 row = (block - span * layout.groups) * ROWS + own_row;
    const int in_span = warp_in_row * 32 + threadIdx.x % 4 * 8;

    const auto entries = read(source, row, span, in_span);
    const auto own =
        generate<8 * PACKS>([&](int k) { return Extremes::of(entries.at[k / 8].at[k % 8]); });
    const Extremes extremes = across_row(sum(own), own_row, warp_in_row);
    if (row >= rows) return;

#pragma unroll
    for (int n = 0; n < PACKS; ++n) {
      const int64 line = uint64(span * SPAN + in_span + n * GAP) / TERMS;
      if (line * TERMS >= layout.source.terms) break;
      write_pieces<PIECES>(lines + (line * rows + row) * LINE_BYTES, own_row, in_span % TERMS / 8,
                           entries.at[n], extremes.power());
    }
    if (in_span == 0)
      store(scales + (span * rows + row) * sizeof(Scale), extremes.scale(source.multiplier(row)));
  }
};

// Splits both factors in one launch, as the host's time to launch exceeds that of a small split.
template <class A, class B, int PIECES>
struct SplitBoth {
  struct Layout {
    typename Split<A, PIECES>::Layout a;
    typename Split<B, PIECES>::Layout b;
    int64 a_blocks;
  };

  static DEVICE void run(const Layout& layout, char* scratch, const char* a_elements,
                         const char* a_row_notes, const char* a_term_notes, const char* b_elements,
                         const char* b_row_notes, const char* b_term_notes) {
    if (blockIdx.x < layout.a_blocks) {
      Split<A, PIECES>::run(layout.a, blockIdx.x, scratch, a_elements, a_row_notes, a_term_notes);
    } else {
      Split<B, PIECES>::run(layout.b, blockIdx.x - layout.a_blocks, scratch, b_elements,
                            b_row_notes, b_term_notes);
    }
  }
};
