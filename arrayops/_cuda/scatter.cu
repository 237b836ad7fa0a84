// Adding up the rows that share an id, as a Source for segments.cuh with the segments of keys.cuh.
#include "bags.cu"
#include "templates/keys.cuh"

enum Target {
  DENSE,   // the result has a row for each row of the table
  SPARSE,  // the result has a row for each distinct id, and those ids are written too
  PADDED,  // like SPARSE, then padded to a row per position with zeros whose id is NO_ROW
  ADD      // the sums, times alpha, are added to the table's own rows
};

// Segments is SortedIds or FewIds. If IN_BAGS, an id's term is the row of `values` for its bag,
// times any weight. MEAN divides that by the bag's divisor, and MAX keeps it only where the id won.
// A thread takes PACKS packs of PACK elements. They lie `layout.packs` packs apart, so that the
// loads of neighbouring threads coalesce.
template <Target TARGET, class Segments, class Value, class Working, class Result, int PACK,
          int PACKS, bool IN_BAGS, Mode MODE, class Weight>
struct Scatter {
  static constexpr int WIDTH = PACK * PACKS;
  using State = Pack<Working, WIDTH>;
  using Scalar = Factor<Working, Weight>;
  using Winners = Pack<int64, WIDTH>;

  struct Layout {
    typename Segments::Layout segments;
    int64 bag_length, packs;
    int64 row_stride, pack_stride;  // of `values`
    int64 out_row_stride, out_pack_stride;
  };

  Layout layout;
  int64 pack;
  char *ids, *flag;  // passed on to Segments; for SortedIds, `ids` is the sort's scratch memory
  const char* values;
  char* found_ids;                      // where a SPARSE or PADDED result's ids go
  const char *alpha, *alpha_on_gpu;     // for ADD: alpha's float64 bits; its address, or null
  const char *weights, *of_bags;        // each id's weight; each bag's winners or divisor
  const char *bag_of, *indptr_summary;  // null unless the bags are ragged

  Segments segments = {layout.segments, ids, flag};
  int64 row;  // the table row of the thread's segment, set by `span`

  struct Loaded {
    Pack<Value, WIDTH> values;
    int64 position;
    Weight weight;
    Scalar divisor;
    Winners winners;
  };

  DEVICE auto find(int64 rank, bool present) const { return segments.position(rank, present); }

  // Loads the thread's elements of a row whose packs are `stride` bytes apart.
  template <class T, bool ONCE = false>
  DEVICE Pack<T, WIDTH> load_own(const char* row, int64 stride, bool present = true) const {
    return bit_cast<Pack<T, WIDTH>>(generate<PACKS>([&](int k) {
      const char* address = row + (pack + k * layout.packs) * stride;
      return ONCE ? load_once<Pack<T, PACK>>(address, present)
                  : load<Pack<T, PACK>>(address, present);
    }));
  }

  template <class Index>
  DEVICE Loaded read(Index found, bool present) const {
    const int64 position = found;
    if constexpr (!IN_BAGS) {
      return {load_own<Value, true>(values + position * layout.row_stride, layout.pack_stride,
                                    present)};
    } else {
      const int64 bag = bag_of ? load<int64>(bag_of + position * sizeof(int64), present)
                               : found / Index(layout.bag_length);
      const char* winners = of_bags + bag * layout.packs * sizeof(Winners);
      return {load_own<Value>(values + bag * layout.row_stride, layout.pack_stride, present),
              position,
              load<Weight>(weights + position * sizeof(Weight), present && !same<Weight, None>),
              load<Scalar>(of_bags + bag * sizeof(Scalar), present && MODE == MEAN),
              load_own<int64>(winners, PACK * sizeof(int64), present && MODE == MAX)};
    }
  }

  DEVICE State state_of(const Loaded& loaded) const {
    return generate<WIDTH>([&](int k) {
      Working term = convert<Working>(loaded.values.at[k]);
      if constexpr (!same<Weight, None>) term = term * conjugate(convert<Scalar>(loaded.weight));
      if constexpr (MODE == MEAN) term = divide_or_zero(term, conjugate(loaded.divisor));
      return MODE != MAX || loaded.winners.at[k] == loaded.position ? term : Working{};
    });
  }

  DEVICE bool is_spoiled() const {
    return load<IndptrSummary>(indptr_summary, IN_BAGS && indptr_summary).is_bad;
  }

  DEVICE Span span(int64 number) {
    const Segment segment = segments.segment(number);
    row = segment.row;
    return is_spoiled() ? Span{} : segment.span;
  }

  DEVICE bool has_groups() const { return segments.has_groups() && !is_spoiled(); }
  DEVICE bool needs_group(Span group) const { return segments.needs_group(group); }

  DEVICE void write(char* out, int64 segment, State total) const {
    if ((TARGET == SPARSE || TARGET == ADD) && row == NO_ROW) return;
    if ((TARGET == SPARSE || TARGET == PADDED) && pack == 0)
      store(found_ids + segment * sizeof(int64), row);
    out += (TARGET == ADD ? row : segment) * layout.out_row_stride;
    if constexpr (TARGET == ADD) {
      const auto held = convert_each<Working>(load_own<Result>(out, layout.out_pack_stride));
      const float64 given = alpha_on_gpu ? load<float64>(alpha_on_gpu) : bit_cast<float64>(alpha);
      const auto factor = convert<RealPart<Working>>(given);
      total = held + generate<WIDTH>([&](int k) { return total.at[k] * factor; });
    }
    if constexpr (IN_BAGS) {
      if (is_spoiled()) total = generate<WIDTH>([](int) { return not_a_number<Working>(); });
    }
    const auto results = bit_cast<Pack<Pack<Result, PACK>, PACKS>>(convert_each<Result>(total));
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      char* address = out + (pack + k * layout.packs) * layout.out_pack_stride;
      TARGET == DENSE ? store_once(address, results.at[k]) : store(address, results.at[k]);
    }
  }
};
