// Turns masks and exclusions into what the scans read: `kept`, the rows that any query may match,
// and `allowed`, a bit for each query and place.
#include "search/lists.cuh"
#include "search/tiles.cuh"

// A Source for ListBits, whose list is the one that `Places` reads.
struct Mask {
  int64 queries, rows, query_stride, row_stride;

  DEVICE uint32 word(const char* mask, uint32 group) const {
    const int count = min(rows - int64(group) * GROUP, int64(GROUP));
    uint32 bits = 0;
    for (int query = 0; query < queries; ++query) {
      const char* first = mask + query * query_stride + group * row_stride * GROUP;
      const auto byte_at = [&](int k) { return load<uint8>(first + k * row_stride, k < count); };
      const bool is_packed = row_stride == 1 && count == GROUP && uint64(first) % 16 == 0;
      const auto bytes = is_packed ? load<Pack<uint8, GROUP>>(first) : generate<GROUP>(byte_at);
#pragma unroll
      for (int k = 0; k < GROUP; ++k) bits |= uint32(bytes.at[k] != 0) << k;
    }
    return bits;
  }

  DEVICE void list(char* kept, uint32 at, uint32 group, int slot) const {
    store(kept + (1 + at) * sizeof(uint32), group * GROUP + slot);
  }

  DEVICE void end(char* kept, uint32 count) const { store(kept, count); }
};

// Fills `allowed`. A warp takes one query and 32 groups. With no mask, every place is allowed.
struct Allow {
  struct Layout {
    int64 groups, warps;  // per query
    Mask mask;
  };

  static DEVICE void run(const Layout& layout, char* allowed, const char* mask, const char* kept) {
    const uint32 warp = blockIdx.x * BLOCK_WARPS + threadIdx.x / 32;
    const uint32 query = warp / uint32(layout.warps), first = warp % uint32(layout.warps) * 32;
    const Places places = Places::of(kept, layout.mask.rows);
    if (query >= layout.mask.queries || first >= places.groups()) return;
    uint32 own = ~0u;
    if (mask) {
      const auto bytes = generate<32>([&](int k) {
        const uint32 row = places.row((first + k) * GROUP + own_lane());
        return load<uint8>(mask + query * layout.mask.query_stride + row * layout.mask.row_stride);
      });
#pragma unroll
      for (int k = 0; k < 32; ++k) {
        const uint32 word = __ballot_sync(~0u, bytes.at[k]);
        if (k == own_lane()) own = word;
      }
    }
    const uint32 group = first + own_lane();
    if (group < layout.groups)
      store(allowed + (query * layout.groups + group) * sizeof(uint32), own);
  }
};

// Clears the bits of excluded rows in `allowed`, with a thread for each.
struct Exclude {
  struct Layout {
    int64 queries, each, strides[2];
    int64 first_row, rows, groups;  // of this chunk of the table
  };

  static DEVICE void run(const Layout& layout, char* allowed, const char* excluded,
                         const char* kept) {
    const int64 thread = int64(blockIdx.x) * BLOCK_THREADS + threadIdx.x;
    const int64 query = thread / layout.each, index = thread % layout.each;
    if (query >= layout.queries) return;
    const char* address = excluded + query * layout.strides[0] + index * layout.strides[1];
    const uint64 row = load<int64>(address) - layout.first_row;
    if (row >= uint64(layout.rows)) return;

    const Places places = Places::of(kept, layout.rows);
    uint32 place = 0;  // a binary search, for the first place whose row is not below `row`
    for (uint32 end = places.count; place < end;) {
      const uint32 middle = (place + end) / 2;
      if (places.row(middle) < row) {
        place = middle + 1;
      } else {
        end = middle;
      }
    }
    if (place == places.count || places.row(place) != row) return;
    uint32* of_query = reinterpret_cast<uint32*>(allowed) + query * layout.groups;
    atomicAnd(of_query + place / GROUP, ~(1u << place % GROUP));
  }
};
