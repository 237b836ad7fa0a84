// The pairs whose cosine reaches a threshold. Each pair that may reach it is marked by a bit, and
// the marked pairs are listed in order and rescored.
#include "search/exact.cuh"
#include "search/lists.cuh"
#include "search/rough.cuh"

// The lane's bits of the group's word, from a test of each of its eight slots.
template <class IsMarked>
DEVICE uint32 marks_of_lane(IsMarked is_marked) {
  return sum(generate<8>([&](int k) { return uint32(is_marked(k)) << k; })) << slot_of_sum(0);
}

// The rough scan's Cut. The marks must be zeroed first.
struct Marks {
  struct Layout {
    float64 threshold;  // between -2 and 2
  };

  static DEVICE uint32 summary_of(const Layout& layout, const Pack<float, 8>& bounds) {
    const float threshold = layout.threshold;
    return marks_of_lane([&](int k) { return bounds.at[k] >= threshold; });
  }

  template <class MarginAt>
  static DEVICE void keep(char* marks, int64 entry, bool stores, uint32 word, MarginAt) {
    if (stores && word) store(marks + entry * sizeof(uint32), word);
  }
};

// The exact scan's Cut, which marks only the pairs that do reach the threshold. Unless a rough scan
// has marked pairs before (IS_MARKED), it scores every group.
template <bool IS_MARKED>
struct ExactMarks {
  char* marks;
  const char* unused;

  DEVICE bool wants(uint32) const { return true; }
  DEVICE bool claims(uint32, int64 entry) const {
    return !IS_MARKED || load<uint32>(marks + entry * sizeof(uint32)) != 0;
  }

  template <class Real>
  DEVICE void keep(int64 entry, bool is_present, const Pack<Real, 8>& scores) const {
    const uint32 own = marks_of_lane([&](int k) { return !isnan(plain(scores.at[k])); });
    const uint32 word = add_within_quad(own);
    if (is_present && lane_in_quad() == 0) store(marks + entry * sizeof(uint32), word);
  }
};

// A Source for ListBits, which lists each marked pair as its query and its row.
struct MarkedPairs {
  int64 groups;

  DEVICE uint32 word(const char* marks, uint32 entry) const {
    return load<uint32>(marks + entry * sizeof(uint32));
  }

  DEVICE void list(char* pairs, uint32 at, uint32 entry, int slot) const {
    store(pairs + at * sizeof(uint2),
          uint2{entry / uint32(groups), entry % uint32(groups) * GROUP + slot});
  }

  DEVICE void end(char*, uint32) const {}
};

// A quad scores each listed pair.
template <class Scorer>
struct RescorePairs {
  using Real = typename Scorer::Real;

  struct Layout {
    int64 count;
    Scorer scorer;
  };

  static DEVICE void run(const Layout& layout, char* scores, const char* pairs, const char* queries,
                         const char* table) {
    const Scorer& scorer = layout.scorer;
    const int64 at = (int64(blockIdx.x) * BLOCK_THREADS + threadIdx.x) / 4;
    const uint2 pair = load<uint2>(pairs + min(at, layout.count - 1) * sizeof(uint2));
    const Real score =
        scorer.score_of_pair(scorer.queries.row(queries, pair.x), scorer.table.row(table, pair.y));
    if (at < layout.count && lane_in_quad() == 0) store(scores + at * sizeof(Real), score);
  }
};
