// The candidates for each query's best k rows.
//
// The rough scan stores a Peak for each query and group. If k groups each have a row whose lower
// bound reaches some *floor*, then no row with an upper bound below the floor is among the best k.
// The other rows are the candidates.
//
// A query with more candidates than its list holds is *crowded*. The exact scan then finds the best
// score of each group that has a candidate, and the best k groups hold the best k rows.
#include "search/exact.cuh"
#include "search/rough.cuh"
#include "templates/selection.cuh"

struct Peak {
  float highest;  // the group's highest upper bound, with its slot in the low 5 bits
  bfloat16 to_second,
      to_lower;  // the distances down to the next upper bound and to its lower bound

  DEVICE int slot() const { return __float_as_uint(highest) % GROUP; }
  DEVICE float second() const { return highest - plain(widen(to_second)); }
  DEVICE float lower() const { return highest - plain(widen(to_lower)); }
};

// The rough scan's Cut, which stores the Peaks.
struct Peaks {
  struct Layout {
    int64 unused;
  };

  // The two highest upper bounds of some rows. Adding two Leaders merges them.
  struct Leaders {
    float first, second;

    DEVICE Leaders operator+(const Leaders& other) const {
      const float runner_up = fmaxf(second, other.second);
      return {higher(first, other.first), fmaxf(runner_up, fminf(first, other.first))};
    }
  };

  // CuPy's flags would make fmaxf flush a subnormal to zero, and so lose its slot.
  static DEVICE float higher(float one, float other) {
    asm("max.f32 %0, %0, %1;" : "+f"(one) : "f"(other));
    return one;
  }

  static DEVICE Leaders summary_of(const Layout&, const Pack<float, 8>& bounds) {
    const auto numbered = [&](int k) {
      uint32 bits = __float_as_uint(bounds.at[k]);
      // This is `bits & -GROUP | k`, for which the compiler would take two instructions.
      asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(-GROUP), "r"(k));
      return __uint_as_float(bits);
    };
    const Leaders best = sum(generate<4>([&](int k) {
      const float one = numbered(2 * k), other = numbered(2 * k + 1);
      return Leaders{higher(one, other), fminf(one, other)};
    }));
    return {__uint_as_float(__float_as_uint(best.first) | slot_of_sum(0)), best.second};
  }

  template <class MarginAt>
  static DEVICE void keep(char* peaks, int64 entry, bool stores, Leaders best, MarginAt margin_at) {
    // Both distances are rounded to the side that keeps more rows.
    Peak peak = {best.first};
    peak.to_second.bits = __float_as_uint(fmaxf(best.first - best.second, 0)) >> 16;
    peak.to_lower.bits = (__float_as_uint(2 * margin_at(peak.slot())) + 0xffff) >> 16;
    if (stores) store(peaks + entry * sizeof(Peak), peak);
  }
};

// Stored as the floor of a query that is not crowded, so that the exact scan skips the query.
[[maybe_unused]] constexpr float SETTLED = 2 * UNBOUNDED;

// The exact scan's Cut, which replaces each group's Peak by the key of its best score.
struct ExactPeaks {
  char* peaks;
  const char* floors;

  DEVICE float floor(uint32 query) const { return load<float>(floors + query * sizeof(float)); }

  DEVICE bool wants(uint32 query) const { return floor(query) != SETTLED; }

  DEVICE bool claims(uint32 query, int64 entry) const {
    const Peak peak = load<Peak>(peaks + entry * sizeof(Peak));
    store(peaks + entry * sizeof(Peak), uint2{});
    return peak.highest >= floor(query);
  }

  template <class Real>
  DEVICE void keep(int64 entry, bool is_present, const Pack<Real, 8>& scores) const {
    const auto own = sum(generate<8>([&](int k) {
      return Largest<Real>{isnan(plain(scores.at[k])) ? 0 : key_of(scores.at[k])};
    }));
    const uint64 key = add_within_warp(own, 4).key;
    if (is_present && lane_in_quad() == 0) store(peaks + entry * sizeof(Peak), key);
  }
};

// The places of one query's candidates, in any order.
struct Candidates {
  uint32* places;
  uint32 room;

  static DEVICE uint32& count() {
    __shared__ uint32 so_far;
    return so_far;
  }

  static DEVICE Candidates of_block(char* lists, int64 room) {
    if (threadIdx.x == 0) count() = 0;
    __syncthreads();
    return {reinterpret_cast<uint32*>(lists) + blockIdx.x * room, uint32(room)};
  }

  DEVICE void add(uint32 first, uint32 many) const {
    const uint32 at = atomicAdd(&count(), many);
    if (at + many > room) return;
    for (uint32 k = 0; k < many; ++k) places[at + k] = first + k;
  }
};

struct Lists {
  int64 k, rows, groups;
  int64 room;  // the length of a query's list, which holds k groups at least
};

// A block finds each query's floor, and lists its candidates.
struct Shortlist {
  struct Layout {
    Lists lists;
    int64 summits;  // the groups are dealt into this many sets, each with one highest lower bound
  };

  // Calls `f` on the Peaks of the groups `first`, `first + step`, and so on.
  template <class F>
  static DEVICE void for_each_peak(const char* peaks, uint32 first, uint32 step, uint32 end, F f) {
    constexpr int TOGETHER = 16;
    for (; first < end; first += TOGETHER * step) {
      const auto some = generate<TOGETHER>([&](int k) {
        return load<uint2>(peaks + (first + k * step) * sizeof(Peak), first + k * step < end);
      });
      finish_issuing_loads();
#pragma unroll
      for (int k = 0; k < TOGETHER; ++k) {
        if (first + k * step < end) f(first + k * step, bit_cast<Peak>(some.at[k]));
      }
    }
  }

  // The k-th largest summit is quicker to find than the k-th largest lower bound, and nearly as
  // high.
  static DEVICE float find_floor(const Layout& layout, const char* peaks, uint32 groups,
                                 float* summits) {
    constexpr float ABOVE_THE_BARRED = -UNBOUNDED / 8;
    const uint32 count = min(uint32(layout.summits), groups);
    if (count < layout.lists.k) return ABOVE_THE_BARRED;
    for (uint32 index = threadIdx.x; index < count; index += blockDim.x) {
      float summit = ABOVE_THE_BARRED;  // fmaxf passes over the NaN of a row that holds one
      for_each_peak(peaks, index, count, groups,
                    [&](uint32, const Peak& peak) { summit = fmaxf(summit, peak.lower()); });
      summits[index] = summit;
    }
    const Cut cut = kth_largest<false>(count, layout.lists.k, 0xf00, [&](int64 index) {
      return Ranked{key_of(float32{summits[index]}), 0};
    });
    return plain(value_of<float32>(cut.bits.key));
  }

  static DEVICE void run(const Layout& layout, char* lists, char* counts, char* floors,
                         char* summits, const char* peaks, const char* kept) {
    const int64 query = blockIdx.x;
    const uint32 groups = Places::of(kept, layout.lists.rows).groups();
    peaks += query * layout.lists.groups * sizeof(Peak);
    const float floor = find_floor(layout, peaks, groups,
                                   reinterpret_cast<float*>(summits) + query * layout.summits);

    const auto candidates = Candidates::of_block(lists, layout.lists.room);
    for_each_peak(peaks, threadIdx.x, blockDim.x, groups, [&](uint32 group, const Peak& peak) {
      if (peak.highest < floor) return;
      const bool is_alone = peak.second() < floor;
      candidates.add(group * GROUP + is_alone * peak.slot(), is_alone ? 1 : GROUP);
    });
    __syncthreads();
    if (threadIdx.x == 0) {
      store(counts + query * sizeof(uint32), candidates.count());
      store(floors + query * sizeof(float), candidates.count() > candidates.room ? floor : SETTLED);
    }
  }
};

// A block lists each crowded query's best k groups. Of two equal groups, the earlier one wins.
struct ShortlistCrowded {
  struct Layout {
    Lists lists;
    int64 differing_bytes;  // of a Ranked, as in selection.cuh
  };

  static DEVICE void run(const Layout& layout, char* lists, char* counts, const char* floors,
                         const char* peaks, const char* kept) {
    const int64 query = blockIdx.x;
    if (load<float>(floors + query * sizeof(float)) == SETTLED) return;
    const uint32 groups = Places::of(kept, layout.lists.rows).groups();
    const uint64* keys = reinterpret_cast<const uint64*>(peaks) + query * layout.lists.groups;
    const auto entry_at = [&](int64 group) { return Ranked{keys[group], ~uint64(group)}; };
    // There are more than k groups, or else their rows would have fitted the list.
    const Cut cut = kth_largest<true>(groups, layout.lists.k, layout.differing_bytes, entry_at);

    const auto candidates = Candidates::of_block(lists, layout.lists.room);
#pragma unroll 4
    for (uint32 group = threadIdx.x; group < groups; group += blockDim.x) {
      if (cut.admits(entry_at(group))) candidates.add(group * GROUP, GROUP);
    }
    __syncthreads();
    if (threadIdx.x == 0) store(counts + query * sizeof(uint32), candidates.count());
  }
};
