// The product of two factors that pieces.cuh has split, on Hopper's tensor cores.
//
// Tensor cores truncate as they add, so they are given only a stretch of 32 heads at a time.
// Ordinary float32 arithmetic adds up the stretches of a span, and then the spans.
#include "templates/late_split.cuh"

constexpr int TILE_LINE_BYTES = TILE * LINE_BYTES;

// How a product is cut into jobs. A job adds up one part of the terms for one tile of the result.
struct Jobs {
  int64 rows, columns;
  int64 lines, part_lines;  // lines in a whole row, and in one part of a row
  int64 tiles_down, tiles_across, count;

  struct Job {
    int part, top, left, lines;
  };

  // Jobs are ordered in bands of BAND rows of tiles, so that running jobs share lines in the cache.
  DEVICE Job at(uint32 index) const {
    constexpr uint32 BAND = 8;
    const uint32 down = tiles_down, across = tiles_across;
    const uint32 part = index / (down * across), tile = index % (down * across);
    const uint32 band = tile / (BAND * across), in_band = tile % (BAND * across);
    const uint32 height = min(down - band * BAND, BAND);
    return {int(part), int(band * BAND + in_band % height) * TILE, int(in_band / height) * TILE,
            int(min(part_lines, lines - part * part_lines))};
  }
};

// Lines pass through a ring of stages in shared memory. A stage holds one line for each of a tile's
// rows, and then one for each of its columns. A turn is one use of a stage.
struct Ring {
  static constexpr int STAGES = 5, STAGE_BYTES = 2 * TILE_LINE_BYTES;
  uint32 stages, barriers;

  DEVICE uint32 stage(uint32 turn) const { return stages + turn % STAGES * STAGE_BYTES; }
  DEVICE Barrier filled(uint32 turn) const { return {barriers + turn % STAGES * 16}; }
  DEVICE Barrier emptied(uint32 turn) const { return {barriers + turn % STAGES * 16 + 8}; }

  DEVICE void set_up() const {
    for (int turn = 0; turn < STAGES; ++turn) {
      filled(turn).set_up(1);
      emptied(turn).set_up(BLOCK_THREADS / 32);
    }
    publish_shared_writes();
  }
};

// One thread fills the ring, a few turns ahead of its block, and goes on from one job to the next.
// A tile at the edge reads past the last row's lines and scales, but those sums are never written.
template <bool COPIES_A>
struct Feeder {
  const char *a, *b;  // the next lines to copy from each factor
  uint32 next_job, turn;
  int lines_left;

  DEVICE void feed(const Ring& ring, const Jobs& jobs, const char* a_lines, const char* b_lines) {
    if (lines_left == 0) {
      if (next_job >= jobs.count) return;
      const auto job = jobs.at(next_job);
      a = a_lines + (job.part * jobs.part_lines * jobs.rows + job.top) * LINE_BYTES;
      b = b_lines + (job.part * jobs.part_lines * jobs.columns + job.left) * LINE_BYTES;
      lines_left = job.lines;
      next_job += gridDim.x;
    }
    if (turn >= Ring::STAGES) ring.emptied(turn).wait(turn / Ring::STAGES - 1);
    ring.filled(turn).arrive_and_expect((COPIES_A + 1) * TILE_LINE_BYTES);
    if (COPIES_A) start_copy(ring.stage(turn), a, TILE_LINE_BYTES, ring.filled(turn));
    start_copy(ring.stage(turn) + TILE_LINE_BYTES, b, TILE_LINE_BYTES, ring.filled(turn));
    a += jobs.rows * LINE_BYTES;
    b += jobs.columns * LINE_BYTES;
    --lines_left;
    ++turn;
  }
};

// A warp's 16 rows of a tile in shared memory, where the sums of the spans are added up.
struct Totals {
  static constexpr int ROWS = 16, BYTES = ROWS * TILE * sizeof(float32);
  char* first;

  // Columns are swizzled by row, so that one column is spread over several banks.
  DEVICE char* at(int row, int column) const {
    return first + (row * TILE + (column ^ row % 4 * 8)) * sizeof(float32);
  }

  // Scales one span's sums and adds them in. `a_scales` and `b_scales` point to the scales of the
  // warp's first row and first column.
  DEVICE void add(const Sums& sums, const char* a_scales, const char* b_scales,
                  bool is_first) const {
    using Pair = Pack<float32, 2>;
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    const auto size = [](const char* scales, int k) {
      return load<Scale>(scales + k * sizeof(Scale)).size();
    };
    const auto of_rows = generate<2>([&](int i) { return size(a_scales, row + 8 * i); });
    const auto of_columns =
        generate<TILE / 4>([&](int k) { return size(b_scales, column + k / 2 * 8 + k % 2); });
    const auto place = [&](int pair) { return at(row + pair % 2 * 8, column + pair / 2 * 8); };
    const auto earlier =
        generate<TILE / 4>([&](int pair) { return load<Pair>(place(pair), !is_first); });
#pragma unroll
    for (int pair = 0; pair < TILE / 4; ++pair) {
      // Apply the two scales one after the other, as their product may be out of range.
      store(place(pair), generate<2>([&](int k) {
              const float32 sum = sums.at[2 * pair + k] * of_columns.at[pair / 2 * 2 + k];
              return multiply_add(sum, of_rows.at[pair % 2], earlier.at[pair].at[k]);
            }));
    }
  }

  template <int WIDTH, class Out>
  DEVICE void write(const Results<Out>& results, int top, int left) const {
    const int rows = min(results.layout.rows - top, int64(ROWS));
#pragma unroll 1
    for (int column = threadIdx.x % 32 * WIDTH; column < TILE; column += 32 * WIDTH) {
      if (!results.has(top, left + column)) break;
      char* out = results.address(top, left + column);
#pragma unroll 8
      for (int row = 0; row < rows; ++row, out += results.layout.row_stride) {
        const auto sums = load<Pack<float32, WIDTH>>(at(row, column));
        store(out, generate<WIDTH>([&](int k) { return results.finished(sums.at[k]); }));
      }
    }
  }
};

// A block stays on its multiprocessor and takes one job after another. Each of its two warp groups
// has half of the tile's rows, and does its float32 adds while the other uses the tensor cores.
// Splitter is a LateSplit of the first factor, or NoSplit.
template <class Out, int PIECES, class Splitter>
struct MultiplyPieces {
  static constexpr bool IS_LATE = !same<Splitter, NoSplit>;
  static constexpr int SPAN_LINES = SPAN / LINE_TERMS<PIECES>;
  static constexpr int STEP = 16 * sizeof(float16), HALF = LINE_BYTES / 2;

  struct Layout {
    Jobs jobs;
    typename Results<Out>::Layout results;
    int64 part_stride;  // bytes from one part's results to the next's
    typename Splitter::Layout splitter;
  };

  struct Shared {
    char stages[Ring::STAGES][Ring::STAGE_BYTES];
    char totals[BLOCK_THREADS / 32][Totals::BYTES];
    uint64 barriers[2 * Ring::STAGES];
  };

  static DEVICE void start_stretch(Sums& sums, Rows a, Rows b, bool adds) {
    start_product(sums, a, b, adds);
    start_product(sums, a + STEP, b + STEP, true);
  }

  // A line's first half is a stretch of heads. The rest is tails, or more heads if PIECES is 1.
  // Products with a tail are so small that `second` may add up a whole span of them.
  template <class F>
  static DEVICE void add_line(Sums& sums, Sums& first, Sums& second, Rows a, Rows b,
                              bool starts_span, OfRows shrinkage, F meanwhile) {
    const auto of_row = [&](int k) { return shrinkage.at[k / 2 % 2]; };
    if constexpr (IS_LATE) {
      sync_warp_group();  // all four warps must have split the line
      second = generate<64>([&](int k) { return second.at[k] * of_row(k); });
    }
    begin_products();
    start_stretch(first, a, b, false);
    end_batch_of_products();
    if constexpr (PIECES == 1) {
      start_stretch(second, a + HALF, b + HALF, false);
    } else {  // a tail times a tail is too small to matter
      start_stretch(second, a, b + HALF, !starts_span);
      start_stretch(second, a + HALF, b, true);
    }
    end_batch_of_products();
    meanwhile();
    wait_for_products<1>(first);
    sums = generate<64>([&](int k) {
      return IS_LATE ? multiply_add(sums.at[k], of_row(k), first.at[k]) : sums.at[k] + first.at[k];
    });
    wait_for_products<0>(second);
    if constexpr (PIECES == 1) sums = sums + second;
  }

  template <class... Pointers>
  static DEVICE void run(const Layout& layout, char* out, const char* a_lines, char* a_scales,
                         const char* b_lines, const char* b_scales, Pointers... of_splitter) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Jobs& jobs = layout.jobs;
    // The shuffle tells the compiler that all lanes agree, which makes addresses cheaper.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const Totals totals = {shared.totals[warp]};
    const Ring ring = {uint32(__cvta_generic_to_shared(shared.stages)),
                       uint32(__cvta_generic_to_shared(shared.barriers))};
    Feeder<!IS_LATE> feeder = {nullptr, nullptr, blockIdx.x, 0, 0};
    const auto feed = [&] {
      if (threadIdx.x == 0) feeder.feed(ring, jobs, a_lines, b_lines);
      __syncwarp();
    };
    if (threadIdx.x == 0) ring.set_up();
    // Fill all the stages but the last. Each turn then refills the stage of the turn before.
#pragma unroll 1
    for (int k = 0; k < Ring::STAGES - 1; ++k) feed();
    __syncthreads();

    uint32 turn = 0;
#pragma unroll 1
    for (uint32 index = blockIdx.x; index < jobs.count; index += gridDim.x) {
      const auto job = jobs.at(index);
      const int top = job.top + warp * Totals::ROWS;
      const int64 first_line = job.part * jobs.part_lines;
      const auto span_of = [&](int line) { return uint64(first_line + line) / SPAN_LINES; };
      Splitter splitter(layout.splitter, top, first_line, job.lines, of_splitter...);
      OfRows shrinkage = {1, 1};
      // Splits the job's `line`, which that turn will multiply.
      const auto split = [&](int line, uint32 turn) {
        if constexpr (IS_LATE) {
          static_assert(Splitter::AHEAD + 2 <= Ring::STAGES);  // the line before is still in use
          const auto stage = [&](uint32 turn) { return shared.stages[turn % Ring::STAGES]; };
          shrinkage = splitter.advance(line, stage(turn), stage(turn + Splitter::AHEAD),
                                       a_scales + span_of(line) * jobs.rows * sizeof(Scale));
        }
      };
#pragma unroll 1
      for (int line = -Splitter::AHEAD; line <= 0; ++line) split(line, turn + line);
#pragma unroll 1
      for (int start = 0; start < job.lines; start += SPAN_LINES) {
        Sums sums{}, first{}, second{};
#pragma unroll 1
        for (int line = 0; line < min(job.lines - start, SPAN_LINES); ++line, ++turn) {
          ring.filled(turn).wait(turn / Ring::STAGES);
          const Rows stage = Rows::at(ring.stage(turn));
          const Rows a = stage + warp / 4 * (TILE_LINE_BYTES / 2), b = stage + TILE_LINE_BYTES;
          add_line(sums, first, second, a, b, line == 0, shrinkage, [&] {
            feed();
            split(start + line + 1, turn + 1);
          });
          if (threadIdx.x % 32 == 0) ring.emptied(turn).arrive();
          __syncwarp();
        }
        if constexpr (PIECES == 2) {
          sums = generate<64>([&](int k) {
            return multiply_add(second.at[k], float32{1 / TAIL_SCALE}, sums.at[k]);
          });
        }
        totals.add(sums, a_scales + (span_of(start) * jobs.rows + top) * sizeof(Scale),
                   b_scales + (span_of(start) * jobs.columns + job.left) * sizeof(Scale),
                   start == 0);
      }
      __syncwarp();
      const Results<Out> results = {layout.results, out + job.part * layout.part_stride};
      if (layout.results.is_packed) {
        totals.write<4>(results, top, job.left);
      } else {
        totals.write<1>(results, top, job.left);
      }
      __syncwarp();
    }
  }
};
