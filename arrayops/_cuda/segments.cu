// The segment sum: adding up the rows that share an id, with no atomics.
//
// `order` sorts the ids' keys, so that each key has one span of sorted positions. A long span would
// keep one thread busy while the rest wait, so each aligned group of GROUP positions that has one
// key is summed first, then each GROUP of such groups, and so on: these are levels 1, 2, ...
// A span then needs fewer than 2 * GROUP rows from each level.
#include "ids.cuh"
#include "lanes.cuh"

// `spans` has one for each row of the table, one for ids with no row, and then a Summary.
struct Span {
  int64 begin, end;
};

struct Summary {
  int64 has_groups, unused;
};

DEVICE Summary& summary_of(char* spans, int64 rows) {
  return reinterpret_cast<Summary*>(spans)[rows + 1];
}

DEVICE int64 thread_index() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class Key>
DEVICE Key sorted_key(const char* keys, const char* order, int64 position) {
  return load<Key>(keys + load<int64>(order + position * sizeof(int64)) * sizeof(Key));
}

// The key of an id is its row, or the number of rows if it has none. This also clears `spans`.
template <class Id, class Key>
struct MakeKeys {
  struct Layout {
    Table table;
    int64 ids;
  };

  static DEVICE void run(const Layout& layout, char* keys, char* spans, const char* ids,
                         char* flag) {
    const int64 index = thread_index();
    if (index < layout.table.rows + 2) store(spans + index * sizeof(Span), Span{});
    if (index >= layout.ids) return;
    const int64 row = layout.table.row_of(load<Id>(ids + index * sizeof(Id)), flag);
    store(keys + index * sizeof(Key), Key(row == NO_ROW ? layout.table.rows : row));
  }
};

// Fills in the span of each key that occurs, given the order.
template <class Key, int GROUP>
struct MarkSpans {
  struct Layout {
    int64 positions, rows;
  };

  static DEVICE void run(const Layout& layout, char* span_bytes, const char* keys,
                         const char* order) {
    Span* spans = reinterpret_cast<Span*>(span_bytes);
    const int64 position = thread_index();
    if (position >= layout.positions) return;
    const Key key = sorted_key<Key>(keys, order, position);
    const Key before = sorted_key<Key>(keys, order, max(position - 1, int64(0)));
    const bool ends_group = position % GROUP == GROUP - 1 && key < layout.rows &&
                            key == sorted_key<Key>(keys, order, position - (GROUP - 1));
    if (ends_group) summary_of(span_bytes, layout.rows).has_groups = 1;
    if (key != before) spans[key].begin = spans[before].end = position;
    if (position == layout.positions - 1) spans[key].end = layout.positions;
  }
};

// For few keys, the order and the spans in one launch: a warp counts the keys that precede its own.
template <class Key, int GROUP>
struct RankKeys {
  struct Layout {
    int64 positions, rows;
  };

  static DEVICE void run(const Layout& layout, char* spans, const char* keys, char* order) {
    const int count = layout.positions, own = thread_index() / 32;
    if (own >= count) return;
    const Key key = load<Key>(keys + own * sizeof(Key));
    int smaller = 0, equal = 0, equal_before = 0;
    for (int other = threadIdx.x % 32; other < count; other += 32) {
      const Key others = load<Key>(keys + other * sizeof(Key));
      smaller += others < key;
      equal += others == key;
      equal_before += others == key && other < own;
    }
    const auto counts = add_within_warp(Pack<int, 3>{{smaller, equal, equal_before}}, 32);
    if (threadIdx.x % 32 != 0) return;
    const Span span = {counts.at[0], counts.at[0] + counts.at[1]};
    store(order + (span.begin + counts.at[2]) * sizeof(int64), int64(own));
    if (counts.at[2] > 0) return;
    store(spans + key * sizeof(Span), span);
    if (span.end - span.begin >= GROUP) summary_of(spans, layout.rows).has_groups = 1;
  }
};

// threadIdx.x runs along a row in packs of WIDTH elements, and threadIdx.y over output rows.
template <class Key, class Value, class Working, class Result, int WIDTH, int UNROLL, int GROUP>
struct SumSegments {
  using Total = Pack<Working, WIDTH>;

  struct Layout {
    int64 level;   // to fill, or 0 for the result
    int64 levels;  // that are filled already
    int64 rows;    // to write
    int64 positions;
    int64 table_rows;
    int64 packs;                    // to a row
    int64 tiles;                    // blocks to a row
    int64 row_stride, pack_stride;  // of the values
  };

  // The sum of `count` packs of T: number k is at first + find(k) * stride. `find` runs a batch
  // ahead of the reads, as it may have to load too.
  template <class T, class Find>
  static DEVICE Total add_rows(int count, const char* first, int64 stride, Find find) {
    Total total{};
    auto rows = generate<UNROLL>([&](int k) { return find(k, k < count); });
#pragma unroll 1
    for (int done = 0; done < count; done += UNROLL) {
      const auto packs = generate<UNROLL>([&](int k) {
        return load_once<Pack<T, WIDTH>>(first + rows.at[k] * stride, done + k < count);
      });
      rows = generate<UNROLL>(
          [&](int k) { return find(done + UNROLL + k, done + UNROLL + k < count); });
      total =
          total + sum(generate<UNROLL>([&](int k) { return convert_each<Working>(packs.at[k]); }));
    }
    return total;
  }

  static DEVICE Total add_span(const Layout& layout, Span span, int64 pack, const char* values,
                               const char* order, const char* partials) {
    Total total{};
    int64 level_size = layout.positions;
    for (int level = 0; span.begin < span.end; ++level) {
      // Whole groups go to the next level, which leaves a head and a tail here.
      Span groups = {int64(uint64(span.begin + GROUP - 1) / GROUP),
                     int64(uint64(span.end) / GROUP)};
      if (level == layout.levels || groups.begin >= groups.end) groups = {};
      const int64 skipped = (groups.end - groups.begin) * GROUP;
      const int count = span.end - span.begin - skipped;
      const int head = skipped ? groups.begin * GROUP - span.begin : count;
      const auto position = [&](int k, bool = true) {
        return span.begin + k + (k < head ? 0 : skipped);
      };
      if (level == 0) {
        total = add_rows<Value>(count, values + pack * layout.pack_stride, layout.row_stride,
                                [&](int k, bool present) {
                                  return load<int64>(order + position(k) * sizeof(int64), present);
                                });
      } else {
        const int64 stride = layout.packs * sizeof(Total);
        total = total + add_rows<Working>(count, partials + pack * sizeof(Total), stride, position);
        partials += level_size * stride;
      }
      level_size = uint64(level_size) / GROUP;
      span = groups;
    }
    return total;
  }

  // `partials` holds the levels one after another, and `out` points into it unless level is 0.
  static DEVICE void run(const Layout& layout, char* out, const char* values, const char* keys,
                         const char* order, char* spans, const char* partials) {
    const uint32 group = layout.tiles == 1 ? blockIdx.x : blockIdx.x / uint32(layout.tiles);
    const int64 pack = int64(blockIdx.x - group * uint32(layout.tiles)) * blockDim.x + threadIdx.x;
    const int64 row = int64(group) * blockDim.y + threadIdx.y;
    if (row >= layout.rows || pack >= layout.packs) return;

    Span span;
    if (layout.level == 0) {
      span = load<Span>(spans + row * sizeof(Span));
    } else {
      if (!summary_of(spans, layout.table_rows).has_groups) return;
      int64 length = 1;
      for (int level = 0; level < layout.level; ++level) length *= GROUP;
      span = {row * length, (row + 1) * length};
      const Key key = sorted_key<Key>(keys, order, span.begin);
      if (key != sorted_key<Key>(keys, order, span.end - 1) || key >= layout.table_rows) return;
    }
    const Total total = add_span(layout, span, pack, values, order, partials);
    if (layout.level == 0) {
      store_once(out + (row * layout.packs + pack) * sizeof(Pack<Result, WIDTH>),
                 convert_each<Result>(total));
    } else {
      store(out + (row * layout.packs + pack) * sizeof(Total), total);
    }
  }
};
