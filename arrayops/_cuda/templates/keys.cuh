// Groups ids into segments. A segment lists the positions of one id, in rising order.
//
// An id's key is its row, or the table's number of rows if it has no row. A dense result has a
// segment for each row of the table. Any other result has one for each row that the ids name.
#include "runtime/ids.cuh"
#include "templates/segments.cuh"
#include "templates/sort.cuh"

struct Segment {
  Span span;
  int64 row;  // NO_ROW if the segment is unused
};

// What SortIds finds. It lies at the start of the sort's scratch memory.
struct Summary {
  Tasks of_sort, of_levels;
  int64 is_refused;  // whether there is a bad id for which the call must raise
  int64 is_unsorted, has_repeats, has_groups, distinct;
  int64 sorted_at, list_at;  // the byte offsets of the sorted entries and of the list of segments
};

// The segments that SortIds has found, read from its list. For a dense result, the list holds the
// begin and end of each row's span. Otherwise it holds each segment's key and the begin of its
// span, and then one more item, which marks the end of the last span.
template <class Index, bool IS_DENSE>
struct SortedIds {
  struct Layout {
    int64 rows, list_at;
  };

  Layout layout;
  const char* scratch;
  char* flag;  // unused, as the sort has already reported any bad id

  DEVICE Summary summary() const { return *reinterpret_cast<const Summary*>(scratch); }

  DEVICE Entry<Index> sorted(int64 rank, bool present = true) const {
    return load<Entry<Index>>(scratch + summary().sorted_at + rank * sizeof(Entry<Index>), present);
  }

  DEVICE Segment segment(int64 number) const {
    const int64 list_at = IS_DENSE ? layout.list_at : summary().list_at;
    const char* listed = scratch + list_at + number * sizeof(Entry<Index>);
    if constexpr (IS_DENSE) {
      const auto edges = load<Pack<Index, 2>>(listed);
      return {{int64(edges.at[0]), int64(edges.at[1])}, number};
    } else {
      if (summary().is_refused || number >= summary().distinct) return {{}, NO_ROW};
      const auto own = load<Entry<Index>>(listed), next = load<Entry<Index>>(listed + sizeof(own));
      return {{int64(own.position), int64(next.position)}, int64(own.key)};
    }
  }

  DEVICE Index position(int64 rank, bool present) const { return sorted(rank, present).position; }
  DEVICE bool has_groups() const { return summary().has_groups; }

  DEVICE bool needs_group(Span group) const {
    const Index key = sorted(group.begin).key;
    return key == sorted(group.end - 1).key && key < layout.rows;
  }
};

// The segments of a few ids, which need no sort: each thread looks through all the ids. Unless the
// result is dense, there is a segment for each position, which is unused if its id came earlier.
template <class Id, bool IS_DENSE>
struct FewIds {
  struct Layout {
    Table table;
    int64 ids;  // the number of ids, which is less than 2 * GROUP
  };

  Layout layout;
  const char* ids;
  char* flag;
  uint64 members;  // bit p is set if position p is in the thread's segment

  DEVICE Id id_at(int64 position) const { return load<Id>(ids + position * sizeof(Id)); }

  DEVICE Segment segment(int64 number) {
    const int64 row = IS_DENSE ? number : layout.table.row_of(id_at(number), nullptr);
    bool has_bad_id = false;
#pragma unroll 16
    for (int position = 0; position < layout.ids; ++position) {
      has_bad_id |= layout.table.lacks(id_at(position));
      members |= uint64(layout.table.row_of(id_at(position), nullptr) == row) << position;
    }
    const bool is_refused = flag && has_bad_id;
    if (is_refused && number == 0) *flag = 1;
    if (!IS_DENSE && (is_refused || row == NO_ROW || __ffsll(members) - 1 < number))
      return {{}, NO_ROW};
    return {{0, __popcll(members)}, row};
  }

  DEVICE uint32 position(int rank, bool) const {
    uint64 later = members;
    for (int k = 0; k < rank; ++k) later &= later - 1;
    return __ffsll(later) - 1;
  }

  DEVICE bool has_groups() const { return false; }
  DEVICE bool needs_group(Span) const { return false; }
};

// Sorts the ids and lists their segments, in phases that each have one task for every Part. Ids
// that are already in order skip the phases that sort. If they strictly rise, as those of a sparse
// gradient do, their entries are the list too. An extra entry with no row follows the ids, so that
// the last span ends like any other.
template <class Id, class Index, bool IS_DENSE, int EACH>
struct SortIds {
  using Sort = SortByDigit<Index, EACH>;
  using Entries = typename Sort::Entries;

  // Before the launch, zero the Summary, the bands' counts, the starts and, if IS_DENSE, the list.
  struct Layout {
    Table table;
    typename Part<EACH>::Layout part;
    int64 digits, digit_bits;
    int64 bands_at, digit_stride, starts_at, list_at, parts_at, entries_at[2];
  };

  // A thread's keys in one tile, and for each the key of the entry before it.
  struct Neighbours {
    Pack<Index, EACH> keys, before;
  };

  const Layout& layout;
  Part<EACH> part;
  char *scratch, *report;

  DEVICE Summary& summary() const { return *reinterpret_cast<Summary*>(scratch); }
  DEVICE Index* counts_at(int64 at) const { return reinterpret_cast<Index*>(scratch + at); }

  DEVICE int64 entries_at(int moves) const {
    return moves % 2 ? layout.entries_at[1] : layout.entries_at[0];
  }

  DEVICE Sort by_digit(int digit) const {
    return {part, digit * int(layout.digit_bits), int(layout.digit_bits),
            counts_at(layout.parts_at), counts_at(layout.bands_at + digit * layout.digit_stride)};
  }

  template <class F>
  DEVICE Neighbours neighbours(int64 first, F key_at) const {
    const auto rank = [&](int k) { return first + part.in_tile(k); };
    return {
        generate<EACH>([&](int k) { return key_at(rank(k), part.has(first, k)); }),
        generate<EACH>([&](int k) { return key_at(rank(k) - 1, part.has(first, k) && rank(k)); })};
  }

  DEVICE Neighbours sorted_neighbours(int moves, int64 first) const {
    return neighbours(first, [&](int64 rank, bool present) {
      return load<Index>(scratch + entries_at(moves) + rank * sizeof(Entry<Index>), present);
    });
  }

  DEVICE bool starts_span(const Neighbours& own, int64 first, int k) const {
    return part.has(first, k) &&
           (own.keys.at[k] != own.before.at[k] || first + part.in_tile(k) == 0);
  }

  // Whether an aligned GROUP of keys all name one row. That means something only if they are
  // sorted.
  DEVICE bool has_group(const Neighbours& own, int64 first) const {
    static_assert(GROUP == 32);
    bool found = false;
#pragma unroll
    for (int k = 0; k < EACH; ++k) {
      const Index key = own.keys.at[k];
      found |= key == __shfl_sync(~0u, key, 0) && key < layout.table.rows && part.has(first, k);
    }
    return found && threadIdx.x % 32 == 31;
  }

  // Waits for the block. Returns true in its first thread, if `holds` is true in any of them.
  static DEVICE bool leads_block_where(bool holds) {
    return __syncthreads_or(holds) && threadIdx.x == 0;
  }

  DEVICE void note_groups(bool has_groups) const {
    if (!leads_block_where(has_groups)) return;
    summary().has_groups = 1;
    if (report) report_at(report).has_groups = 1;
  }

  // Writes each id's Entry, counts the first digit, and finds out whether the keys are in order.
  DEVICE void make_entries(const char* ids, bool raises) const {
    bool falls = false, repeats = false, has_groups = false, has_bad_id = false;
    Index first_gap = 0;  // where an entry with no row follows one with a row, if in this thread
    by_digit(0).count([&](int64 first) {
      const Neighbours own = neighbours(first, [&](int64 position, bool present) {
        present &= position + 1 < layout.part.entries;
        const Id id = load<Id>(ids + position * sizeof(Id), present);
        const int64 row = layout.table.row_of(id, nullptr);
        has_bad_id |= present & layout.table.lacks(id);
        return Index(present & (row != NO_ROW) ? row : layout.table.rows);
      });
      has_groups |= has_group(own, first);
      return generate<EACH>([&](int k) {
        const int64 position = first + part.in_tile(k);
        const Entry<Index> entry = {own.keys.at[k], Index(position)};
        if (part.has(first, k)) store(scratch + entries_at(0) + position * sizeof(entry), entry);
        const bool follows_row = position && own.before.at[k] < layout.table.rows;
        falls |= position && entry.key < own.before.at[k];
        repeats |= follows_row && entry.key == own.before.at[k];
        if (follows_row && entry.key == layout.table.rows) first_gap = position;
        return entry;
      });
    });
    const bool is_unsorted = __syncthreads_or(falls);
    if (is_unsorted && threadIdx.x == 0) summary().is_unsorted = 1;
    if (first_gap && !is_unsorted) summary().distinct = first_gap;  // right if the keys rise
    if (leads_block_where(repeats)) summary().has_repeats = 1;
    if (has_bad_id && raises) summary().is_refused = 1;
    note_groups(has_groups);
  }

  // Returns how many spans start among the thread's sorted keys. For a dense result, it lists them.
  DEVICE Index survey_sorted(int moves) const {
    Index starts = 0;
    bool has_groups = false;
    for (int64 first = part.begin(); first < part.end(); first += Sort::TILE) {
      const Neighbours own = sorted_neighbours(moves, first);
      has_groups |= has_group(own, first);
#pragma unroll
      for (int k = 0; k < EACH; ++k) {
        starts += starts_span(own, first, k);
        if (!IS_DENSE || !starts_span(own, first, k)) continue;
        const Index rank = first + part.in_tile(k);
        const auto edges = reinterpret_cast<Pack<Index, 2>*>(scratch + layout.list_at);
        edges[own.keys.at[k]].at[0] = rank;
        if (rank) edges[own.before.at[k]].at[1] = rank;
      }
    }
    note_groups(has_groups);
    return starts;
  }

  // Publishes the part's count of starts, and returns the sum of the earlier parts' counts. Their
  // tasks were taken first, so the wait ends. A count is stored plus 1, as 0 means not yet known.
  DEVICE Index starts_before(Index of_thread) const {
    volatile Index* counts = counts_at(layout.starts_at);
    const Index own = add_across_x<BLOCK_THREADS>(of_thread);
    if (threadIdx.x == 0) counts[part.number] = own + 1;
    Index earlier = 0;
    for (uint32 other = threadIdx.x; other < part.number; other += BLOCK_THREADS) {
      Index count = 0;
      while (!count) count = counts[other];
      earlier += count - 1;
    }
    return add_across_x<BLOCK_THREADS>(earlier);
  }

  // `listed` is the number of segments that start in earlier parts.
  DEVICE void list_distinct(int moves, Index listed) const {
    Neighbours own = sorted_neighbours(moves, part.begin());
    for (int64 first = part.begin(); first < part.end(); first += Sort::TILE) {
      const auto starts =
          generate<EACH>([&](int k) { return __ballot_sync(~0u, starts_span(own, first, k)); });
      const uint32 in_warp = sum(generate<EACH>([&](int k) { return __popc(starts.at[k]); }));
      const Scan scan = scan_block(threadIdx.x % 32 == 31 ? in_warp : 0);
      Index next = listed + scan.before;
#pragma unroll
      for (int k = 0; k < EACH; next += __popc(starts.at[k++])) {
        if (!starts_span(own, first, k)) continue;
        const Index number = next + __popc(starts.at[k] & earlier_lanes());
        const Entry<Index> entry = {own.keys.at[k], Index(first + part.in_tile(k))};
        store(scratch + layout.list_at + number * sizeof(entry), entry);
        if (entry.key < layout.table.rows) continue;
        summary().distinct = number;
        if (report) report_at(report).distinct = number;
      }
      listed += scan.total;
      own = sorted_neighbours(moves, first + Sort::TILE);
    }
  }

  // Sums up what phase 0 has found.
  DEVICE void conclude(int moves, bool rises, char* flag) const {
    summary().sorted_at = entries_at(moves);
    summary().list_at = rises ? entries_at(0) : layout.list_at;
    if (summary().is_refused) *flag = 1;
    if (rises && report) report_at(report).distinct = summary().distinct;
  }

  // `moves` is the number of digits to sort by, or 0 if the ids are in order. Phase 0 makes the
  // entries, later phases move and count them in turn, and the last phase lists the segments.
  DEVICE void run_phase(int phase, int moves) const {
    const Sort sort = by_digit(phase / 2);
    const char* entries = scratch + entries_at(phase / 2);
    if (phase < 2 * moves && phase % 2) {
      sort.move(scratch + entries_at(phase / 2 + 1), entries);
    } else if (phase < 2 * moves) {
      sort.count([&](int64 first) { return sort.read(entries, first); });
    } else {
      const Index starts = survey_sorted(moves);
      if constexpr (!IS_DENSE) list_distinct(moves, starts_before(starts));
    }
  }

  static DEVICE void run(const Layout& layout, char* scratch, const char* ids, char* flag,
                         char* report) {
    Summary& summary = *reinterpret_cast<Summary*>(scratch);
    Tasks& tasks = summary.of_sort;
    const uint32 parts = layout.part.parts;
    const auto for_task = [&](uint32 task) {
      return SortIds{layout, {layout.part, task % parts}, scratch, report};
    };
    uint32 task = tasks.take();
    for (; task < parts; task = tasks.finish_and_take()) for_task(task).make_entries(ids, flag);
    tasks.wait_for(parts);
    const int moves = summary.is_unsorted ? layout.digits : 0;
    const bool rises = !IS_DENSE && !summary.is_unsorted && !summary.has_repeats;
    if (task == parts && threadIdx.x == 0) for_task(task).conclude(moves, rises, flag);
    for (; !rises && task / parts <= max(2 * moves, 1); task = tasks.finish_and_take()) {
      if (task >= 2 * parts) tasks.wait_for(task / parts * parts);
      for_task(task).run_phase(task / parts, moves);
    }
  }
};
