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
  int64 is_unsorted, has_groups, distinct;
  int64 sorted_at;  // the byte offset of the sorted entries in the scratch memory
};

// The segments that SortIds has found, read from its list at `list_at`. For a dense result, the
// list holds the begin and end of each row's span. Otherwise it holds each segment's key and the
// begin of its span, and then one more item, which marks the end of the last span.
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
    const char* listed = scratch + layout.list_at + number * sizeof(Entry<Index>);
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
// that are already in order, as those of a sparse gradient are, skip the phases that sort. An extra
// entry with no row follows the ids, so that the last span ends like any other.
template <class Id, class Index, bool IS_DENSE>
struct SortIds {
  static constexpr int MOST = Part::MOST;
  using Sort = SortByDigit<Index>;
  using Entries = typename Sort::Entries;

  // Before the launch, zero the Summary, the counts of the bands and, if IS_DENSE, the list.
  struct Layout {
    Table table;
    Part::Layout part;
    int64 digits, digit_bits;
    int64 bands_at, digit_stride, list_at, parts_at, starts_at, entries_at[2];
  };

  // A thread's keys in one tile, and for each the key of the entry before it.
  struct Neighbours {
    Pack<Index, MOST> keys, before;
  };

  const Layout& layout;
  Part part;
  char* scratch;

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
        generate<MOST>([&](int k) { return key_at(rank(k), part.has(first, k)); }),
        generate<MOST>([&](int k) { return key_at(rank(k) - 1, part.has(first, k) && rank(k)); })};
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

  // How many spans start among a thread's keys, and whether an aligned GROUP of keys all name one
  // row. Both mean something only if the keys are sorted.
  struct Survey {
    Index starts;
    bool has_groups;
  };

  DEVICE void add_to(Survey& survey, const Neighbours& own, int64 first) const {
    static_assert(GROUP == 32);
#pragma unroll
    for (int k = 0; k < MOST; ++k) {
      const Index key = own.keys.at[k];
      const bool is_like_first = key == __shfl_sync(~0u, key, 0) && key < layout.table.rows;
      survey.has_groups |= is_like_first && threadIdx.x % 32 == 31 && part.has(first, k);
      survey.starts += starts_span(own, first, k);
    }
  }

  DEVICE void write(const Survey& survey) const {
    if (survey.has_groups) summary().has_groups = 1;
    if constexpr (!IS_DENSE) {
      const Index starts = add_across_x<BLOCK_THREADS>(survey.starts);
      if (threadIdx.x == 0) counts_at(layout.starts_at)[part.number] = starts;
    }
  }

  // Writes each id's Entry, counts the first digit, and surveys the keys in case they are sorted.
  DEVICE void make_entries(const char* ids, bool raises) const {
    Survey survey{};
    bool falls = false, has_bad_id = false;
    by_digit(0).count([&](int64 first) {
      const Neighbours own = neighbours(first, [&](int64 position, bool present) {
        present &= position + 1 < layout.part.entries;
        const Id id = load<Id>(ids + position * sizeof(Id), present);
        const int64 row = layout.table.row_of(id, nullptr);
        has_bad_id |= present & layout.table.lacks(id);
        return Index(present & (row != NO_ROW) ? row : layout.table.rows);
      });
      add_to(survey, own, first);
      return generate<MOST>([&](int k) {
        const int64 position = first + part.in_tile(k);
        const Entry<Index> entry = {own.keys.at[k], Index(position)};
        if (part.has(first, k)) store(scratch + entries_at(0) + position * sizeof(entry), entry);
        falls |= position && entry.key < own.before.at[k];
        return entry;
      });
    });
    if (__syncthreads_or(falls) && threadIdx.x == 0) summary().is_unsorted = 1;
    if (has_bad_id && raises) summary().is_refused = 1;
    write(survey);
  }

  // Surveys the sorted keys. For a dense result, this also lists each row's span.
  DEVICE void survey_sorted(int moves) const {
    Survey survey{};
    for (int64 first = part.begin(); first < part.end(); first += part.tile()) {
      const Neighbours own = sorted_neighbours(moves, first);
      add_to(survey, own, first);
#pragma unroll
      for (int k = 0; k < MOST; ++k) {
        if (!IS_DENSE || !starts_span(own, first, k)) continue;
        const Index rank = first + part.in_tile(k);
        const auto edges = reinterpret_cast<Pack<Index, 2>*>(scratch + layout.list_at);
        edges[own.keys.at[k]].at[0] = rank;
        if (rank) edges[own.before.at[k]].at[1] = rank;
      }
    }
    write(survey);
  }

  DEVICE void list_distinct(int moves, char* report) const {
    Neighbours own = sorted_neighbours(moves, part.begin());
    Index listed = 0;
    for (uint32 other = threadIdx.x; other < part.number; other += BLOCK_THREADS)
      listed += counts_at(layout.starts_at)[other];
    listed = add_across_x<BLOCK_THREADS>(listed);
    for (int64 first = part.begin(); first < part.end(); first += part.tile()) {
      const auto starts =
          generate<MOST>([&](int k) { return __ballot_sync(~0u, starts_span(own, first, k)); });
      const uint32 in_warp = sum(generate<MOST>([&](int k) { return __popc(starts.at[k]); }));
      const Scan scan = scan_block(threadIdx.x % 32 == 31 ? in_warp : 0);
      Index next = listed + scan.before;
#pragma unroll
      for (int k = 0; k < MOST; next += __popc(starts.at[k++])) {
        if (!starts_span(own, first, k)) continue;
        const Index number = next + __popc(starts.at[k] & earlier_lanes());
        const Entry<Index> entry = {own.keys.at[k], Index(first + part.in_tile(k))};
        store(scratch + layout.list_at + number * sizeof(entry), entry);
        if (entry.key < layout.table.rows) continue;
        summary().distinct = number;
        if (report) report_at(report).distinct = number;
      }
      listed += scan.total;
      own = sorted_neighbours(moves, first + part.tile());
    }
  }

  DEVICE void conclude(int moves, char* flag, char* report) const {
    summary().sorted_at = entries_at(moves);
    if (summary().is_refused) *flag = 1;
    if (!IS_DENSE && report) report_at(report).has_groups = summary().has_groups;
  }

  // `moves` is the number of digits to sort by, or 0 if the ids are in order. Phase 0 makes the
  // entries, later phases move and count them in turn, and the last phase lists the segments.
  static DEVICE int last_phase(int moves) { return IS_DENSE ? max(2 * moves, 1) : 2 * moves + 1; }

  DEVICE void run_phase(int phase, int moves, char* flag, char* report) const {
    const Sort sort = by_digit(phase / 2);
    const char* entries = scratch + entries_at(phase / 2);
    if (phase < 2 * moves && phase % 2) {
      sort.move(scratch + entries_at(phase / 2 + 1), entries);
    } else if (phase < 2 * moves) {
      sort.count([&](int64 first) { return sort.read(entries, first); });
    } else if (IS_DENSE || phase == 2 * moves) {
      survey_sorted(moves);
    } else {
      list_distinct(moves, report);
    }
    if (phase == last_phase(moves) && part.number == 0 && threadIdx.x == 0)
      conclude(moves, flag, report);
  }

  static DEVICE void run(const Layout& layout, char* scratch, const char* ids, char* flag,
                         char* report) {
    Summary& summary = *reinterpret_cast<Summary*>(scratch);
    Tasks& tasks = summary.of_sort;
    const uint32 parts = layout.part.parts;
    const auto for_task = [&](uint32 task) {
      return SortIds{layout, {layout.part, task % parts}, scratch};
    };
    uint32 task = tasks.take();
    for (; task < parts; task = tasks.finish_and_take()) for_task(task).make_entries(ids, flag);
    tasks.wait_for(parts);
    const int moves = summary.is_unsorted ? layout.digits : 0;
    for (; task / parts <= last_phase(moves); task = tasks.finish_and_take()) {
      if (task >= 2 * parts) tasks.wait_for(task / parts * parts);
      for_task(task).run_phase(task / parts, moves, flag, report);
    }
  }
};
