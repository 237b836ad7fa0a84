#include "runtime/ids.cuh"

// Copies the table row of each id to `out`, in words of BYTES bytes. threadIdx.x runs along a row,
// and threadIdx.y over the ids.
template <class Id, int BYTES, int UNROLL>
struct Gather {
  using Item = Pack<uint8, BYTES>;

  struct Layout {
    Table table;
    int64 ids, words;  // `words` is per row
    int64 groups;      // blocks per strip of columns; the grid takes one strip after another
    int64 row_stride, word_stride;
  };

  static DEVICE void run(const Layout& layout, char* out, const char* table, const char* ids,
                         char* flag) {
    const uint32 strip = blockIdx.x / uint32(layout.groups);
    const uint32 group = blockIdx.x - strip * uint32(layout.groups);
    const int64 word = int64(strip) * blockDim.x + threadIdx.x;
    const auto position = [&](int k) {
      return (int64(group) * UNROLL + k) * blockDim.y + threadIdx.y;
    };
    const auto wanted = generate<UNROLL>(
        [&](int k) { return load<Id>(ids + position(k) * sizeof(Id), position(k) < layout.ids); });
    const auto items = generate<UNROLL>([&](int k) {
      const bool present = position(k) < layout.ids;
      const int64 row = layout.table.row_of(wanted.at[k], present && word == 0 ? flag : nullptr);
      return load<Word<Item>>(table + row * layout.row_stride + word * layout.word_stride,
                              present && row != NO_ROW && word < layout.words);
    });
#pragma unroll
    for (int k = 0; k < UNROLL; ++k) {
      if (position(k) < layout.ids && word < layout.words) {
        store_once(out + (position(k) * layout.words + word) * BYTES, items.at[k]);
      }
    }
  }
};
