// The segment sum: adding up the rows that share a key, with no atomics.
//
// `order` sorts the keys, so that each key has one span of sorted positions. A long span would
// keep one thread busy while the rest wait, so each aligned group of GROUP positions that has one
// key is summed first, then each GROUP of such groups, and so on: these are levels 1, 2, ...
// A span then needs fewer than 2 * GROUP rows from each level.
#include "packs.cuh"

struct Span {
  int64 begin, end;
};

template <class Key>
DEVICE Key sorted_key(const char* keys, const char* order, int64 position) {
  return load<Key>(keys + load<int64>(order + position * sizeof(int64)) * sizeof(Key));
}

// Fills in the span of each key that occurs. The others stay zero.
template <class Key>
struct MarkSpans {
  struct Layout {
    int64 positions;
  };

  static DEVICE void run(const Layout& layout, char* span_bytes, const char* keys, const char* order) {
    Span* spans = reinterpret_cast<Span*>(span_bytes);
    const int64 position = int64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (position >= layout.positions) return;
    const Key key = sorted_key<Key>(keys, order, position);
    const Key before = sorted_key<Key>(keys, order, max(position - 1, int64(0)));
    if (key != before) spans[key].begin = spans[before].end = position;
    if (position == layout.positions - 1) spans[key].end = layout.positions;
  }
};

// threadIdx.x runs along a row in packs of WIDTH elements, and threadIdx.y over output rows.
template <class Key, class Value, class Working, class Result, int WIDTH, int UNROLL, int GROUP>
struct SumSegments {
  using Total = Pack<Working, WIDTH>;

  struct Layout {
    int64 level;       // to fill, or 0 for the result
    int64 levels;      // that are filled already
    int64 rows;        // to write
    int64 positions;
    int64 key_count;   // larger keys are left out
    int64 packs;       // to a row
    int64 tiles;       // blocks to a row
    int64 row_stride, pack_stride;  // of the values
  };

  // The sum of read(0), ..., read(count - 1), which are packs. Zeros are read past the end.
  template <class Read>
  static DEVICE Total add_rows(int count, Read read) {
    Total total{};
#pragma unroll 1
    for (int first = 0; first < count; first += UNROLL) {
      const auto rows = generate<UNROLL>([&](int k) { return read(first + k, first + k < count); });
      total = generate<WIDTH>([&](int column) {
        return total.at[column] +
               sum(generate<UNROLL>([&](int k) { return convert<Working>(rows.at[k].at[column]); }));
      });
    }
    return total;
  }

  static DEVICE Total add_span(const Layout& layout, Span span, int64 pack, const char* values,
                               const char* order, const char* partials) {
    Total total{};
    int64 level_size = layout.positions;
    for (int level = 0; span.begin < span.end; ++level) {
      // Whole groups go to the next level, which leaves a head and a tail here.
      Span groups = {(span.begin + GROUP - 1) / GROUP, span.end / GROUP};
      if (level == layout.levels || groups.begin >= groups.end) groups = {};
      const int64 skipped = (groups.end - groups.begin) * GROUP;
      const int count = span.end - span.begin - skipped;
      const int head = skipped ? groups.begin * GROUP - span.begin : count;
      const auto position = [&](int k) { return span.begin + k + (k < head ? 0 : skipped); };

      Total part;
      if (level == 0) {
        part = add_rows(count, [&](int k, bool present) {
          const int64 row = load<int64>(order + position(k) * sizeof(int64), present);
          return load<Pack<Value, WIDTH>>(values + row * layout.row_stride + pack * layout.pack_stride, present);
        });
      } else {
        part = add_rows(count, [&](int k, bool present) {
          return load<Total>(partials + (position(k) * layout.packs + pack) * sizeof(Total), present);
        });
        partials += level_size * layout.packs * sizeof(Total);
      }
      total = generate<WIDTH>([&](int column) { return total.at[column] + part.at[column]; });
      level_size /= GROUP;
      span = groups;
    }
    return total;
  }

  // `partials` holds the levels one after another, and `out` points into it unless level is 0.
  static DEVICE void run(const Layout& layout, char* out, const char* values, const char* keys,
                         const char* order, const char* spans, const char* partials) {
    const uint32 group = blockIdx.x / uint32(layout.tiles);
    const int64 pack = int64(blockIdx.x - group * uint32(layout.tiles)) * blockDim.x + threadIdx.x;
    const int64 row = int64(group) * blockDim.y + threadIdx.y;
    if (row >= layout.rows || pack >= layout.packs) return;

    Span span;
    if (layout.level == 0) {
      span = load<Span>(spans + row * sizeof(Span));
    } else {
      int64 length = 1;
      for (int level = 0; level < layout.level; ++level) length *= GROUP;
      span = {row * length, (row + 1) * length};
      const Key key = sorted_key<Key>(keys, order, span.begin);
      if (key != sorted_key<Key>(keys, order, span.end - 1) || key >= layout.key_count) return;
    }
    const Total total = add_span(layout, span, pack, values, order, partials);
    if (layout.level == 0) {
      store(out + (row * layout.packs + pack) * sizeof(Pack<Result, WIDTH>), convert_each<Result>(total));
    } else {
      store(out + (row * layout.packs + pack) * sizeof(Total), total);
    }
  }
};
