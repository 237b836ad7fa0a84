// Embedding bags, as a Source for segments.cuh whose segments are the bags.
#include "runtime/ids.cuh"
#include "templates/ranking.cuh"
#include "templates/segments.cuh"

// For the gradient, WINNERS finds the position of each maximum, and DIVISORS each mean's divisor.
enum Mode { SUM, MEAN, MAX, WINNERS, DIVISORS };

// Stands for the element type of the weights, or of indptr, when there is no such array.
struct None {
  char unused;
};

// What CheckIndptr finds. It must be zeroed before that launch.
struct IndptrSummary {
  int64 is_bad, has_groups;
};

template <class Edge>
DEVICE int64 edge_at(const char* indptr, int64 index) {
  return load<Edge>(indptr + index * sizeof(Edge));
}

// Returns the bag that holds the id at `position`. The result is in range even if indptr is bad.
template <class Edge>
DEVICE int64 bag_at(const char* indptr, int64 bags, int64 position) {
  int64 low = 0, high = bags - 1;
  while (low < high) {
    const int64 middle = (low + high + 1) / 2;
    if (edge_at<Edge>(indptr, middle) <= position) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// Checks that indptr runs from 0 to the number of ids and never falls. Unless `bag_of` is null, the
// kernel also writes the bag of each id there.
template <class Edge>
struct CheckIndptr {
  struct Layout {
    int64 bags, ids;
  };

  static DEVICE void run(const Layout& layout, char* summary_bytes, const char* indptr,
                         char* report, char* bag_of) {
    const int64 index = thread_index();
    if (bag_of && index < layout.ids)
      store(bag_of + index * sizeof(int64), bag_at<Edge>(indptr, layout.bags, index));
    if (index > layout.bags) return;
    auto& summary = *reinterpret_cast<IndptrSummary*>(summary_bytes);
    const bool is_last = index == layout.bags;
    const Span span = {edge_at<Edge>(indptr, index),
                       is_last ? layout.ids : edge_at<Edge>(indptr, index + 1)};
    if (span.uses_groups()) summary.has_groups = 1;
    if (span.end < span.begin || (index == 0 && span.begin != 0) ||
        (is_last && span.begin != span.end)) {
      summary.is_bad = 1;
      if (report) report_at(report).bad_indptr = 1;
    }
  }
};

// The type of a weight or a divisor, which is real unless the weights are complex.
template <class Working, class Weight>
using Factor = Either<is_complex<Weight>, Working, RealPart<Working>>;

template <class Sums, class Factor>
struct Weighed {
  Sums sums;
  Factor weight;

  DEVICE Weighed operator+(const Weighed& other) const {
    return {sums + other.sums, weight + other.weight};
  }
};

template <Mode MODE, class Id, class Value, class Weight, class Edge, class Working, class Result,
          int WIDTH>
struct Bags {
  using Scalar = Factor<Working, Weight>;
  static constexpr bool IS_RAGGED = !same<Edge, None>, IS_WEIGHED = !same<Weight, None>;

  struct Layout {
    Table table;
    int64 bags, length;  // `length` is the ids per bag, unless the bags are ragged
    int64 packs, row_stride, pack_stride;
  };

  Layout layout;
  int64 pack;
  const char *table, *ids, *weights, *indptr, *summary;
  char* flag;

  struct Found {
    int64 position;
    Id id;
    Weight weight;
  };

  struct Loaded {
    Pack<Value, WIDTH> values;
    Found found;
    bool counts;
  };

  DEVICE Found find(int64 position, bool present) const {
    return {position, load<Id>(ids + position * sizeof(Id), present),
            load<Weight>(weights + position * sizeof(Weight), present && IS_WEIGHED)};
  }

  DEVICE Loaded read(const Found& found, bool present) const {
    const int64 row = layout.table.row_of(found.id, present && pack == 0 ? flag : nullptr);
    const bool counts = present && row != NO_ROW;
    const char* address = table + row * layout.row_stride + pack * layout.pack_stride;
    return {load<Pack<Value, WIDTH>>(address, counts && MODE != DIVISORS), found, counts};
  }

  static DEVICE auto state_of(const Loaded& loaded) {
    auto values = convert_each<Working>(loaded.values);
    Scalar weight = convert<Scalar>(RealPart<Working>{1});
    if constexpr (IS_WEIGHED) weight = convert<Scalar>(loaded.found.weight);
    if (!loaded.counts) weight = {};
    if constexpr (IS_WEIGHED)
      values = generate<WIDTH>([&](int k) { return values.at[k] * weight; });

    if constexpr (MODE == SUM) {
      return values;
    } else if constexpr (MODE == MEAN) {
      return Weighed<decltype(values), Scalar>{values, weight};
    } else if constexpr (MODE == MAX) {
      return generate<WIDTH>(
          [&](int k) { return Largest<Working>{loaded.counts ? key_of(values.at[k]) : 0}; });
    } else if constexpr (MODE == WINNERS) {
      return generate<WIDTH>([&](int k) {
        return loaded.counts ? Ranked::of(values.at[k], loaded.found.position) : Ranked{};
      });
    } else {
      return Pack<Scalar, 1>{{weight}};
    }
  }

  using State = decltype(state_of(Loaded{}));

  DEVICE IndptrSummary checked() const { return load<IndptrSummary>(summary, IS_RAGGED); }

  DEVICE Span span(int64 bag) const {
    if constexpr (IS_RAGGED) {
      const Span edges = {edge_at<Edge>(indptr, bag), edge_at<Edge>(indptr, bag + 1)};
      return checked().is_bad ? Span{} : edges;
    } else {
      return {bag * layout.length, (bag + 1) * layout.length};
    }
  }

  DEVICE bool has_groups() const {
    return !IS_RAGGED || (checked().has_groups && !checked().is_bad);
  }

  DEVICE bool needs_group(Span group) const {
    Span own;
    if constexpr (IS_RAGGED) {
      own = span(bag_at<Edge>(indptr, layout.bags, group.begin));
    } else {
      own = span(group.begin / layout.length);
    }
    return group.end <= own.end && own.uses_groups();
  }

  DEVICE void write(char* out, int64 bag, const State& total) const {
    auto results = generate<WIDTH>([&](int k) {
      if constexpr (MODE == MEAN) {
        return convert<Result>(divide_or_zero(total.sums.at[k], total.weight));
      } else if constexpr (MODE == MAX) {
        return convert<Result>(total.at[k].key ? value_of<Working>(total.at[k].key) : Working{});
      } else if constexpr (MODE == WINNERS) {
        return total.at[k].index();
      } else {
        return convert<Result>(total.at[k]);
      }
    });
    if constexpr (MODE != WINNERS) {
      if (checked().is_bad) results = generate<WIDTH>([](int) { return not_a_number<Result>(); });
    }
    store_once(out + (bag * layout.packs + pack) * sizeof(results), results);
  }
};
