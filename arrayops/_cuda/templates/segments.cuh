// Adding up the rows of each segment, with no atomics. segments.py plans the launches.
//
// A segment is a span of positions, and each position gives one row, or term, to add. A long
// segment would keep one thread busy while the rest wait. So each aligned group of GROUP positions
// within it is summed first (level 1), then each GROUP of those sums (level 2), and so on. A span
// then needs fewer than 2 * GROUP rows from each level.
//
// A Source supplies the terms. It is built from its Layout, the index of the thread's pack within a
// row, and its pointers. It has:
//   State                       What is added up, with operator+. All-zero bits are its zero.
//   find(position, present)     Makes a term's first loads, such as its id, one batch ahead.
//   read(found, present)        Loads the term's row, given what `find` returned.
//   state_of(loaded)            Returns the term's State, given what `read` returned.
//   span(segment)               Returns the segment's Span.
//   write(out, segment, State)  Stores the segment's total.
//   has_groups()                Whether any segment may use the levels.
//   needs_group(span)           Whether a segment will use the sum of this aligned span.
#include "runtime/packs.cuh"
#include "templates/tasks.cuh"

constexpr int GROUP = 32;

struct Span {
  int64 begin, end;

  DEVICE bool uses_groups() const { return end - begin >= 2 * GROUP; }
};

template <class Source, int STATE_BYTES, int UNROLL>
struct SumSegments {
  using State = typename Source::State;
  static_assert(sizeof(State) == STATE_BYTES);

  struct Layout {
    int64 levels;  // how many levels this launch fills, or 0 if it writes the result
    int64 segments, positions;
    int64 packs;  // per row; threadIdx.x runs along the packs, and threadIdx.y over the rows
    int64 tiles;  // blocks per row
    typename Source::Layout source;
  };

  // Reads the rows of a level above 0, with the same interface as a Source's terms.
  struct Sums {
    const char* first;
    int64 stride;

    DEVICE int64 find(int64 position, bool) const { return position; }
    DEVICE State read(int64 position, bool present) const {
      return load_once<State>(first + position * stride, present);
    }
    DEVICE State state_of(const State& state) const { return state; }
  };

  template <class Terms, class Position>
  static DEVICE State add_terms(const Terms& terms, int count, Position position) {
    const auto find = [&](int first) {
      return generate<UNROLL>(
          [&](int k) { return terms.find(position(first + k), first + k < count); });
    };
    State total{};
    auto found = find(0);
#pragma unroll 1
    for (int done = 0; done < count; done += UNROLL) {
      const auto loaded =
          generate<UNROLL>([&](int k) { return terms.read(found.at[k], done + k < count); });
      found = find(done + UNROLL);
      total = total + sum(generate<UNROLL>([&](int k) { return terms.state_of(loaded.at[k]); }));
    }
    return total;
  }

  static DEVICE State add_span(const Layout& layout, const Source& source, Span span, Sums sums) {
    State total{};
    // Most segments of a sparse gradient have one term, which takes far fewer instructions to add.
    if (__all_sync(__activemask(), span.end - span.begin <= 1)) {
      if (span.begin >= span.end) return total;
      return total + source.state_of(source.read(source.find(span.begin, true), true));
    }
    int64 level_size = layout.positions;
    for (int level = 0; span.begin < span.end; ++level) {
      // Whole groups are left to the next level. This level adds the terms before and after them.
      Span groups = {int64(uint64(span.begin + GROUP - 1) / GROUP),
                     int64(uint64(span.end) / GROUP)};
      if (!span.uses_groups()) groups = {};
      const int64 skipped = (groups.end - groups.begin) * GROUP;
      const int count = span.end - span.begin - skipped;
      const int head = skipped ? groups.begin * GROUP - span.begin : count;
      const auto position = [&](int k) { return span.begin + k + (k < head ? 0 : skipped); };
      if (level == 0) {
        total = add_terms(source, count, position);
      } else {
        total = total + add_terms(sums, count, position);
        sums.first += level_size * sums.stride;
      }
      level_size = uint64(level_size) / GROUP;
      span = groups;
    }
    return total;
  }

  // The rows that a block writes: rows of one level or, if `level` is 0, rows of the result.
  struct Job {
    int level;
    int64 rows, rows_before;  // rows in this level, and in the lower levels of `partials`
    uint32 block;             // the block's index within its level
  };

  static DEVICE Job job_in_levels(const Layout& layout, uint32 task) {
    Job job = {1, int64(uint64(layout.positions) / GROUP), 0, task};
    while (job.level < layout.levels) {
      const uint32 blocks = (job.rows + blockDim.y - 1) / blockDim.y * layout.tiles;
      if (job.block < blocks) break;
      job = {job.level + 1, job.rows / GROUP, job.rows_before + job.rows, job.block - blocks};
    }
    return job;
  }

  static DEVICE void fill(const Layout& layout, const Job& job, Source& source, char* out,
                          char* partials) {
    const uint32 group = layout.tiles == 1 ? job.block : job.block / uint32(layout.tiles);
    const int64 pack = int64(job.block - group * uint32(layout.tiles)) * blockDim.x + threadIdx.x;
    const int64 row = int64(group) * blockDim.y + threadIdx.y;
    if (row >= job.rows || pack >= layout.packs) return;
    source.pack = pack;

    Span span;
    if (job.level == 0) {
      span = source.span(row);
    } else {
      int64 length = 1;
      for (int level = 0; level < job.level; ++level) length *= GROUP;
      span = {row * length, (row + 1) * length};
      if (!source.needs_group(span)) return;
    }
    const Sums sums = {partials + pack * sizeof(State), layout.packs * int64(sizeof(State))};
    const State total = add_span(layout, source, span, sums);
    if (job.level == 0) {
      source.write(out, row, total);
    } else {
      store(partials + ((job.rows_before + row) * layout.packs + pack) * sizeof(State), total);
    }
  }

  // `partials` holds the levels one after another. If there are several levels to fill, the Tasks
  // at `tasks_address` makes each wait for the one below.
  template <class... Pointers>
  static DEVICE void run(const Layout& layout, char* out, char* partials, char* tasks_address,
                         Pointers... pointers) {
    Source source = {layout.source, 0, pointers...};
    Tasks& tasks = *reinterpret_cast<Tasks*>(tasks_address);
    Job job = {0, layout.segments, 0, blockIdx.x};
    if (layout.levels) {
      if (!source.has_groups()) return;
      const uint32 task = layout.levels > 1 ? tasks.take() : blockIdx.x;
      job = job_in_levels(layout, task);
      if (job.level > 1) tasks.wait_for(task - job.block);
    }
    fill(layout, job, source, out, partials);
    if (job.level && job.level < layout.levels) tasks.finish();
  }
};
