// The exact scores of each query's candidates, and the best k of them, in order.
#include "search/exact.cuh"
#include "templates/selection.cuh"

// A few warps score each query's candidates, eight at a time.
template <class Scorer>
struct Rescore {
  using Real = typename Scorer::Real;

  struct Layout {
    int64 warps, room, groups;  // per query
    Scorer scorer;
  };

  static DEVICE void run(const Layout& layout, char* scores, const char* lists, const char* counts,
                         const char* queries, const char* table, const char* kept,
                         const char* allowed) {
    const Scorer& scorer = layout.scorer;
    // Each query's first warps, which are the busiest, are spread over the multiprocessors.
    const uint32 warp = threadIdx.x / 32 * gridDim.x + blockIdx.x;
    const uint32 query = warp % uint32(scorer.queries.rows),
                 turn = warp / uint32(scorer.queries.rows);
    if (turn >= layout.warps) return;
    const uint32 count = load<uint32>(counts + query * sizeof(uint32));
    const Places places = Places::of(kept, scorer.table.rows);
#pragma unroll 1
    for (uint32 first = 8 * turn; first < count; first += 8 * layout.warps) {
      const int64 at = query * layout.room + min(first + own_quad(), count - 1);
      const uint32 place = load<uint32>(lists + at * sizeof(uint32));
      const Real score = scorer.score_of_pair(scorer.queries.row(queries, query),
                                              scorer.table.row(table, places.row(place)));
      // A group that is listed whole may have barred rows and empty slots.
      const int64 entry = query * layout.groups + place / GROUP;
      const uint32 slots = allowed ? load<uint32>(allowed + entry * sizeof(uint32)) : ~0u;
      const bool is_open = place < places.count && slots >> place % GROUP & 1;
      if (first + own_quad() < count && lane_in_quad() == 0) {
        store(scores + at * sizeof(Real), is_open ? score : not_a_number<Real>());
      }
    }
  }
};

// The exact scan's Cut for a search with no shortlist. It stores every score.
struct AllScores {
  char* scores;
  const char* unused;

  DEVICE bool wants(uint32) const { return true; }
  DEVICE bool claims(uint32, int64) const { return true; }

  template <class Real>
  DEVICE void keep(int64 entry, bool is_present, const Pack<Real, 8>& own) const {
    if (is_present) store(scores + (entry * GROUP + slot_of_sum(0)) * sizeof(Real), own);
  }
};

// A block picks each query's best k entries, in any order. If there are fewer, it pads with zeros.
template <class Real>
struct KeepBest {
  struct Layout {
    int64 k, room;
    int64 first_row, rows;  // of this chunk of the table
    int64 differing_bytes;  // of a Ranked, as in selection.cuh
  };

  // With no `lists`, every place is a candidate. `earlier` is null, or the best of earlier chunks.
  static DEVICE void run(const Layout& layout, char* best, const char* earlier, const char* scores,
                         const char* lists, const char* counts, const char* kept) {
    const int64 query = blockIdx.x, k = layout.k, carried = earlier ? k : 0;
    const Places places = Places::of(kept, layout.rows);
    const int64 count =
        carried + (lists ? load<uint32>(counts + query * sizeof(uint32)) : places.count);
    const auto entry_at = [&](int64 index) {
      if (index < carried) return load<Ranked>(earlier + (query * k + index) * sizeof(Ranked));
      const int64 at = query * layout.room + index - carried;
      const Real score = load<Real>(scores + at * sizeof(Real));
      const uint32 place = lists ? load<uint32>(lists + at * sizeof(uint32)) : index - carried;
      const int64 row = layout.first_row + places.row(place);
      return isnan(plain(score)) ? Ranked{} : Ranked::of(score, row);
    };
    const Cut cut =
        count > k ? kth_largest<true>(count, k, layout.differing_bytes, entry_at) : Cut{};

    __shared__ uint32 found;
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    Ranked* own = reinterpret_cast<Ranked*>(best) + query * k;
    for (int64 index = threadIdx.x; index < count; index += blockDim.x) {
      const Ranked entry = entry_at(index);
      if (entry.key && cut.admits(entry)) own[atomicAdd(&found, 1u)] = entry;
    }
    __syncthreads();
    for (int64 index = found + threadIdx.x; index < k; index += blockDim.x) own[index] = {};
  }
};

// Writes the results in order. With no `order` from a sort, a few lanes share each result, and find
// its rank by counting the entries that beat it.
template <class Real>
struct WriteBest {
  struct Layout {
    int64 queries, k;
    int64 lanes;  // per result
  };

  static DEVICE void run(const Layout& layout, char* values, char* indices, const char* best,
                         const char* order) {
    const int lanes = layout.lanes, lane = threadIdx.x & (lanes - 1);
    const int64 result = int64(blockIdx.x) * (BLOCK_THREADS / lanes) + threadIdx.x / lanes;
    const int64 own = min(result, layout.queries * layout.k - 1);
    const int64 index = own % layout.k, first = own - index;
    const auto entry_at = [&](int64 at) {
      return load<Ranked>(best + (first + at) * sizeof(Ranked));
    };
    const Ranked entry = entry_at(order ? load<int64>(order + own * sizeof(int64)) : index);
    int better = 0;
    if (!order) {
#pragma unroll 16
      for (int other = lane; other < int(layout.k); other += lanes) {
        better += entry < entry_at(other);
      }
      better = add_within_warp(better, lanes);
    }
    if (result != own || lane) return;
    const int64 rank = !order && entry.key ? better : index;
    const Real missing = convert<Real>(__hiloint2double(0xfff00000, 0));  // -inf
    store(values + (first + rank) * sizeof(Real), entry.key ? value_of<Real>(entry.key) : missing);
    store(indices + (first + rank) * sizeof(int64), entry.index());
  }
};
