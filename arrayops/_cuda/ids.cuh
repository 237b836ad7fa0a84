#include "packs.cuh"

enum : int64 { NO_ROW = -1 };

struct Table {
  int64 rows, padding;

  // An id outside the table has no row, and sets `flag` unless that is null.
  template <class Id>
  DEVICE int64 row_of(Id id, char* flag) const {
    if (uint64(id) < uint64(rows)) return int64(id) == padding ? NO_ROW : int64(id);
    if (flag) *flag = 1;
    return NO_ROW;
  }
};
