// Adding up the rows that share an id, as a Source for segments.cuh whose segments are the keys.
#include "bags.cu"
#include "keys.cuh"

enum Target {
  DENSE,   // a row for each of the table's
  SPARSE,  // a row for each distinct id, and that id
  ADD      // added to the table's own rows
};

// If the ids are IN_BAGS, a term is the row of its bag, times what the bag's mode calls for.
template <Target TARGET, class Key, class Value, class Working, class Result, int WIDTH,
          bool IN_BAGS, Mode MODE, class Weight>
struct Scatter {
  using State = Pack<Working, WIDTH>;
  using Scalar = Factor<Working, Weight>;
  using Winners = Pack<int64, WIDTH>;

  struct Layout {
    int64 table_rows, bag_length, packs;
    int64 row_stride, pack_stride;  // of the values
    int64 out_row_stride, out_pack_stride;
  };

  Layout layout;
  int64 pack;
  const char *values, *keys, *order;
  char* spans;  // null, like the order, if the ids strictly rise and all have rows
  char* out_ids;
  const char* weights;
  const char* of_bags;                  // their winners or divisors
  const char *bag_of, *indptr_summary;  // null unless the bags are ragged

  struct Loaded {
    Pack<Value, WIDTH> values;
    int64 position;
    Weight weight;
    Scalar divisor;
    Winners winners;
  };

  DEVICE int64 find(int64 position, bool present) const {
    return sorted_position(order, position, present);
  }

  DEVICE Loaded read(int64 position, bool present) const {
    const char* column = values + pack * layout.pack_stride;
    if constexpr (!IN_BAGS) {
      return {load_once<Pack<Value, WIDTH>>(column + position * layout.row_stride, present)};
    } else {
      const int64 bag = bag_of ? load<int64>(bag_of + position * sizeof(int64), present)
                               : position / layout.bag_length;
      return {load<Pack<Value, WIDTH>>(column + bag * layout.row_stride, present), position,
              load<Weight>(weights + position * sizeof(Weight), present && !same<Weight, None>),
              load<Scalar>(of_bags + bag * sizeof(Scalar), present && MODE == MEAN),
              load<Winners>(of_bags + (bag * layout.packs + pack) * sizeof(Winners),
                            present && MODE == MAX)};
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

  DEVICE int64 segments(int64 most) const {
    return TARGET != DENSE && spans ? summary_of(spans).distinct : most;
  }

  DEVICE Span span(int64 segment) const {
    if (is_spoiled()) return {};
    return TARGET == ADD && !spans ? Span{segment, segment + 1}
                                   : load<Span>(reinterpret_cast<char*>(&span_of(spans, segment)));
  }

  DEVICE bool needs_group(Span group) const {
    if (!summary_of(spans).has_groups || is_spoiled()) return false;
    const Key key = sorted_key<Key>(keys, order, group.begin);
    return key == sorted_key<Key>(keys, order, group.end - 1) && key < layout.table_rows;
  }

  DEVICE void write(char* out, int64 segment, Span span, State total) const {
    const int64 id = TARGET == DENSE ? segment : sorted_key<Key>(keys, order, span.begin);
    if (TARGET == SPARSE && pack == 0) store(out_ids + segment * sizeof(int64), id);
    out += (TARGET == ADD ? id : segment) * layout.out_row_stride + pack * layout.out_pack_stride;
    if constexpr (TARGET == ADD)
      total = convert_each<Working>(load<Pack<Result, WIDTH>>(out)) + total;
    if constexpr (IN_BAGS) {
      if (is_spoiled()) total = generate<WIDTH>([](int) { return not_a_number<Working>(); });
    }
    if (TARGET == DENSE) {
      store_once(out, convert_each<Result>(total));
    } else {
      store(out, convert_each<Result>(total));
    }
  }
};
