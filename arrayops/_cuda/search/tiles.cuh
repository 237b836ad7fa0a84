// How a search reads its matrices, and shares out the pairs of a query and a row.
//
// The rows that a mask keeps are numbered in order, and that number is a row's *place*. With no
// mask, the place is the row's index. 32 places make a *group*, and a place's position in its group
// is its *slot*. A warp scores a *tile* of queries against one group at a time, by itself.
#include "runtime/warp_products.cuh"
#include "templates/lanes.cuh"

constexpr int GROUP = 32;
[[maybe_unused]] constexpr int BLOCK_WARPS = BLOCK_THREADS / 32;

// A matrix of T. One load can read PACK elements of a row.
template <class T, int PACK>
struct Matrix {
  using Element = T;

  // N elements as 32-bit words, so that narrow elements stay packed in their registers.
  template <int N>
  using Bits = Pack<uint32, N * sizeof(T) / 4>;

  int64 rows, width, row_stride, element_stride;

  DEVICE const char* row(const char* matrix, int64 index) const {
    const char* first = matrix + index * row_stride;
    asm("" : "+l"(first));  // or else the compiler works it out again for each load
    __builtin_assume(__isGlobal(first));
    return first;
  }

  DEVICE const char* address(const char* row, int64 column) const {
    return row + column * (PACK > 1 ? int64(sizeof(T)) : element_stride);
  }

  // Reads N elements, with zeros past the row's end. With IS_STREAMED they bypass the first-level
  // cache, which leaves it to the queries.
  template <int N, bool IS_STREAMED = false, class Index>
  DEVICE Bits<N> read(const char* row, Index first) const {
    constexpr int EACH = PACK < N ? PACK : N;
    return bit_cast<Bits<N>>(generate<N / EACH>([&](int k) {
      const Index column = first + k * EACH;
      if constexpr (IS_STREAMED && EACH == N) {
        return bit_cast<Pack<T, N>>(stream(address(row, column), column < Index(width)));
      } else {
        return load<Pack<T, EACH>>(address(row, column), column < Index(width));
      }
    }));
  }

  template <int WORDS>
  static DEVICE auto elements(const Pack<uint32, WORDS>& bits) {
    return bit_cast<Pack<T, 4 * WORDS / sizeof(T)>>(bits);
  }

  static DEVICE uint4 stream(const char* address, bool present) {
#if __CUDA_ARCH__ >= 800
    uint4 word = {};
    asm volatile(
        "{ .reg .pred present; setp.ne.b32 present, %5, 0;\n"
        "@present ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(word.x), "+r"(word.y), "+r"(word.z), "+r"(word.w)
        : "l"(address), "r"(int(present)));
    return word;
#else
    return load<uint4>(address, present);
#endif
  }
};

struct Places {
  const uint32* rows;  // null with no mask
  uint32 count;

  // `kept` is null, or else holds the count of the kept rows and then the rows.
  static DEVICE Places of(const char* kept, int64 table_rows) {
    const auto* words = reinterpret_cast<const uint32*>(kept);
    return kept ? Places{words + 1, words[0]} : Places{nullptr, uint32(table_rows)};
  }

  DEVICE uint32 groups() const { return (count + GROUP - 1) / GROUP; }

  // The row at a place. A place past the end gives the last row, and its scores are dropped later.
  DEVICE uint32 row(uint32 place) const {
    place = min(place, count - 1);
    return rows ? rows[place] : place;
  }

  // A bit for each slot that has a row.
  DEVICE uint32 filled(uint32 group) const {
    const uint32 left = count - group * GROUP;
    return left < GROUP ? (1u << left) - 1 : ~0u;
  }
};

// Quad g reads the rows in slots 4g to 4g + 3, as column g of four products. So lane t of any quad
// gets the sums of slots 8t to 8t + 7.
DEVICE uint32 place_to_read(uint32 group, int product) {
  return group * GROUP + 4 * own_quad() + product;
}
DEVICE int slot_of_sum(int index) { return 8 * lane_in_quad() + index; }

// Each lane of a quad has four values. Lane t gets the quad's total of the values at index t.
template <class T>
DEVICE T own_of_quad_totals(const Pack<T, 4>& values) {
  const auto halve = [&](int bit, T first, T second) {
    if (lane_in_quad() & bit) {
      const T other = first;
      first = second, second = other;
    }
    return first + from_partner(second, bit);
  };
  return halve(2, halve(1, values.at[0], values.at[1]), halve(1, values.at[2], values.at[3]));
}

// How the work is dealt out: each block takes one tile, and a share of the groups. Blocks with the
// same share run at the same time, and so find their rows in the cache.
struct Tiles {
  int64 queries, count;
  int64 groups;  // of the whole table; an array with an entry per group has this many per query
  int64 is_triangle;  // if set, the table starts with the queries, and only later rows count

  DEVICE uint32 own() const { return blockIdx.x % uint32(count); }

  DEVICE int64 entry(uint32 query, uint32 group) const { return query * groups + group; }

  template <class F>
  DEVICE void for_each_group(const Places& places, uint32 first_query, F f) const {
    const uint32 share = blockIdx.x / uint32(count), shares = gridDim.x / uint32(count);
    const uint32 first = is_triangle ? first_query / GROUP : 0;
#pragma unroll 1
    for (uint32 group = first + share * BLOCK_WARPS + threadIdx.x / 32; group < places.groups();
         group += shares * BLOCK_WARPS) {
      f(group);
    }
  }

  // A bit for each slot that the query may match. `allowed` is null, or has such a word for each
  // query and group.
  DEVICE uint32 open_slots(const Places& places, const char* allowed, uint32 query,
                           uint32 group) const {
    uint32 slots = places.filled(group);
    if (allowed && query < queries) slots &= load<uint32>(allowed + 4 * entry(query, group));
    if (is_triangle && group <= query / GROUP) {
      slots &= group == query / GROUP ? ~1u << query % GROUP : 0;
    }
    return slots;
  }
};
