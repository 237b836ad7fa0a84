#include "runtime/packs.cuh"

enum : int64 { NO_ROW = -1 };

// What kernels report to the host, in pinned memory. A `flag` argument points to `bad_id`.
struct Report {
  int64 bad_id, bad_indptr, distinct, has_groups;
};

DEVICE Report& report_at(char* address) { return *reinterpret_cast<Report*>(address); }

DEVICE int64 thread_index() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

struct Table {
  int64 rows, padding;

  template <class Id>
  DEVICE bool lacks(Id id) const {
    return uint64(id) >= uint64(rows);
  }

  // Returns the id's row, or NO_ROW for the padding id and for an id outside the table. An id
  // outside the table also sets `*flag`, unless `flag` is null.
  template <class Id>
  DEVICE int64 row_of(Id id, char* flag) const {
    if (!lacks(id)) return int64(id) == padding ? NO_ROW : int64(id);
    if (flag) *flag = 1;
    return NO_ROW;
  }
};

template <class Id, int UNROLL>
struct CheckIds {
  struct Layout {
    Table table;
    int64 ids;
  };

  static DEVICE void run(const Layout& layout, const char* ids, char* flag) {
    const auto position = [&](int k) {
      return (int64(blockIdx.x) * UNROLL + k) * blockDim.x + threadIdx.x;
    };
    const auto loaded = generate<UNROLL>(
        [&](int k) { return load<Id>(ids + position(k) * sizeof(Id), position(k) < layout.ids); });
#pragma unroll
    for (int k = 0; k < UNROLL; ++k)
      layout.table.row_of(loaded.at[k], position(k) < layout.ids ? flag : nullptr);
  }
};
