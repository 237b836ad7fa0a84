// The scan that bounds every score, from products in float16. docs/search.md proves the bound.
//
// Let `sum` be the product of a query's rest and a row in float16. The unit query's score is then
// query.along * row.along + row.step * sum, to within a *margin* of query.rest * row.error +
// row.slack. The bounds never reach memory: a `Cut` stores what it needs for each group.
#include "search/queries.cuh"

// The upper bound of a row that must be rescored. A barred row gets its negative. Unlike inf, it
// stays a number when its last bits are changed.
[[maybe_unused]] constexpr float UNBOUNDED = 1e38f;

struct RowBound {
  float along, step, error, slack;
  bool is_barred, is_unbounded;
};

// What the scan's own arithmetic loses: see `Losses` in rough.py.
struct Losses {
  float64 rounding, underflow, slack;

  DEVICE float slack_at(float length) const { return fmaf(float(slack), length, 1e-30f); }
};

// Within these lengths, neither squares nor dot products leave the range of float32.
DEVICE bool is_ordinary(float length) { return length > 0x1p-35f && length < 0x1p50f; }

// A lane's sums for a tile of 16 * SIXTEENS queries, and the four products that make up a group.
template <int SIXTEENS>
using TileSums = Pack<Pack<float4, 4>, SIXTEENS>;

// The product of a tile and a group. Rows go from memory straight to the registers that tensor
// cores read. A lane reads a *run* of TERMS elements in one load, and RUNS runs of each row at a
// time.
template <class Table, int SIXTEENS, int RUNS>
struct GroupProduct {
  using Element = typename Table::Element;
  static constexpr int TERMS = sizeof(Element) < 4 ? 16 / sizeof(Element) : 4;
  using Run = typename Table::template Bits<TERMS>;
  using RunOfHalves = Pack<Halves, TERMS / 2>;

  // `to_halves` takes a product's number, the column at which a run starts, and the run.
  template <class ToHalves>
  static DEVICE TileSums<SIXTEENS> of(const Table& table, const Pack<const char*, 4>& rows,
                                      const char* rests, ToHalves to_halves) {
    constexpr int BATCH = RUNS * 4 * TERMS;
    const auto column = [](int first, int run) {
      return first + (4 * run + lane_in_quad()) * TERMS;
    };
    TileSums<SIXTEENS> sums{};
    const uint4* next_rests = reinterpret_cast<const uint4*>(rests) + own_lane();
    const auto read = [&](int first) {
      return generate<4 * RUNS>([&](int k) {
        return table.template read<TERMS, true>(rows.at[k / RUNS], column(first, k % RUNS));
      });
    };
    auto runs = read(0);
#pragma unroll 1
    for (int first = 0; first < int(table.width); first += BATCH) {
      const auto halves = generate<4 * RUNS>(
          [&](int k) { return to_halves(k / RUNS, column(first, k % RUNS), runs.at[k]); });
      runs = read(first + BATCH);  // these arrive while the tensor cores work
#pragma unroll
      for (int step = 0; step < BATCH / 16; ++step) {
#pragma unroll
        for (int sixteen = 0; sixteen < SIXTEENS; ++sixteen, next_rests += 32) {
          const uint4 a = *next_rests;
#pragma unroll
          for (int product = 0; product < 4; ++product) {
            const RunOfHalves& run = halves.at[product * RUNS + step / (TERMS / 4)];
            const int at = step % (TERMS / 4) * 2;
            add_products(sums.at[sixteen].at[product], a, uint2{run.at[at], run.at[at + 1]});
          }
        }
      }
    }
    return sums;
  }
};

// With a byte n as its low bits, the float16 1024 becomes 1024 + n. That is quicker than a cast.
DEVICE Pack<Halves, 8> halves_of_int8(const Pack<uint32, 4>& words) {
  return generate<8>([&](int k) {
    const uint32 plus_128 = words.at[k / 2] ^ 0x80808080;
    const Halves plus_1152 = __byte_perm(plus_128, 0x64646464, k % 2 ? 0x4342 : 0x4140);
    Halves halves;
    asm("sub.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(plus_1152), "r"(0x64806480));
    return halves;
  });
}

// The rows of a SearchIndex's sketch, whose bounds are stored.
template <class Table, bool IS_COSINE>
struct SketchRows {
  static constexpr bool READS_CENTRE = false;

  struct Layout {
    Table table;
    int64 factor_stride;
    Losses losses;
  };

  const Layout& layout;
  const char* factors;  // along, step, error and length

  // Fills `sums`, and returns the bound of `own_row`, whose slot is the lane's number.
  template <int SIXTEENS, int RUNS>
  DEVICE RowBound multiply(TileSums<SIXTEENS>& sums, const Pack<const char*, 4>& rows,
                           uint32 own_row, const char* rests) {
    const auto own = generate<4>([&](int k) {
      return load<float>(factors + k * layout.factor_stride + own_row * sizeof(float));
    });
    using Product = GroupProduct<Table, SIXTEENS, RUNS>;
    sums = Product::of(layout.table, rows, rests, [](int, int, const typename Product::Run& run) {
      return halves_of_int8(run);
    });
    const float along = own.at[0], step = own.at[1], error = own.at[2], length = own.at[3];
    const float codes_length = sqrtf(fmaxf(1 - along * along, 0) + 0x1p-14f) + error;
    const bool is_zero_row = along == 0 && step == 0 && error == 0;
    const float size = IS_COSINE ? 1 : length;
    return {along * size,
            step * size / REST_SCALE,
            fmaf(float(layout.losses.rounding), codes_length, error) * size,
            layout.losses.slack_at(size),
            IS_COSINE && isnan(length),
            !IS_COSINE && !is_ordinary(length) && !is_zero_row};
  }
};

// The rows of the table itself, whose bounds are found in the same pass.
template <class Table, bool IS_COSINE>
struct PlainRows {
  using Element = typename Table::Element;
  static constexpr bool READS_CENTRE = true;
  static constexpr bool FITS_FLOAT16 = same<Element, float16> || same<Element, int8>;

  struct Layout {
    Table table;
    Losses losses;
  };

  const Layout& layout;
  const char* centre;
  float scale = 1;  // the factor that brought the lane's last row into the range of float16

  struct RowSums {
    float squares, along;
    bool has_nonzero;
  };

  template <int WORDS>
  DEVICE auto to_halves(const Pack<uint32, WORDS>& run, int column, float by, RowSums& sums) const {
    constexpr int TERMS = 4 * WORDS / sizeof(Element);
    Pack<Halves, TERMS / 2> halves;
    Pack<float, TERMS> values;
    if constexpr (FITS_FLOAT16) {
      if constexpr (same<Element, int8>) {
        halves = halves_of_int8(run);
      } else {
        halves = run;
      }
      values = generate<TERMS>([&](int k) { return half_at(halves.at[k / 2], k % 2); });
    } else {
      const auto elements = Table::elements(run);
      values = generate<TERMS>([&](int k) { return plain(convert<float32>(elements.at[k])); });
      halves = generate<TERMS / 2>(
          [&](int k) { return round_to_halves(values.at[2 * k] * by, values.at[2 * k + 1] * by); });
      if constexpr (can_be_unsafe<Element>) sums.has_nonzero |= has_nonzero(elements);
    }
    const auto of_centre = bit_cast<Pack<float, TERMS>>(generate<TERMS / 4>(
        [&](int k) { return reinterpret_cast<const float4*>(centre)[column / 4 + k]; }));
#pragma unroll
    for (int k = 0; k < TERMS; ++k) {
      sums.squares = fmaf(values.at[k], values.at[k], sums.squares);
      sums.along = fmaf(values.at[k], of_centre.at[k], sums.along);
    }
    return halves;
  }

  // Of the quad's four rows, lane t takes the totals of row t.
  static DEVICE RowSums own_totals(const Pack<RowSums, 4>& parts) {
    RowSums own{};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      // Only a zero row may have a length of zero.
      const bool is_lost = parts.at[k].squares == 0 && parts.at[k].has_nonzero;
      const float squares = add_within_quad(is_lost ? 0x1p-120f : parts.at[k].squares);
      const float along = add_within_quad(parts.at[k].along);
      if (k == lane_in_quad()) own = {squares, along};
    }
    return own;
  }

  // A row's length is known only once it is read. If its scale then proves wrong, the group is read
  // again. Most tables need that once for each warp, or never.
  template <int SIXTEENS, int RUNS>
  DEVICE RowBound multiply(TileSums<SIXTEENS>& sums, const Pack<const char*, 4>& rows, uint32,
                           const char* rests) {
#pragma unroll 1
    while (true) {
      const auto scales = generate<4>([&](int k) { return from_lane(scale, 4 * own_quad() + k); });
      Pack<RowSums, 4> parts{};
      using Product = GroupProduct<Table, SIXTEENS, RUNS>;
      sums = Product::of(layout.table, rows, rests,
                         [&](int product, int column, const typename Product::Run& run) {
                           return to_halves(run, column, scales.at[product], parts.at[product]);
                         });
      const RowSums own = own_totals(parts);
      const float length = sqrtf(own.squares), scaled = length * scale;
      const bool is_off =
          !FITS_FLOAT16 && is_ordinary(length) && (scaled < 0x1p-4f || scaled > 0x1p15f);
      if (!__any_sync(~0u, is_off)) return bound_of(own.along, length);
      if (is_off) scale = plain(power_of_two<float32>(5 - ilogbf(length)));
    }
  }

  DEVICE RowBound bound_of(float along, float length) const {
    const float size = IS_COSINE ? 1 : length;
    const float to_score = length == 0 ? 0
                           : IS_COSINE ? 1 / length
                                       : 1,
                per_half = to_score / scale;
    return {along * to_score,
            per_half / REST_SCALE,
            float(layout.losses.rounding) * size + float(layout.losses.underflow) * per_half,
            layout.losses.slack_at(size),
            bool(isnan(length)),
            !is_ordinary(length) && length != 0};
  }
};

// Copies in the block's shared memory, where reads don't queue behind those of the table.
struct SharedCopies {
  int used = 0;  // words

  // The whole block makes the copy. Returns its address.
  DEVICE const char* add(const char* source, int bytes) {
    extern __shared__ uint4 shared_words[];
    uint4* copy = shared_words + used;
    const int words = bytes / sizeof(uint4);
#pragma unroll 8
    for (int word = threadIdx.x; word < words; word += BLOCK_THREADS) {
      copy[word] = __ldg(reinterpret_cast<const uint4*>(source) + word);
    }
    used += words;
    return reinterpret_cast<const char*>(copy);
  }
};

// A `Cut` has `summary_of`, which reduces a lane's upper bounds for one query to something that `+`
// merges, and `keep`, which stores the group's summary. `keep` gets a function from a slot to its
// margin. With IS_SHARED, the block first copies its tile to shared memory.
template <class Rows, class Cut, int SIXTEENS, int RUNS, bool IS_SHARED>
struct RoughScan {
  static constexpr int TILE_QUERIES = 16 * SIXTEENS;

  struct Layout {
    Tiles tiles;
    int64 padded_width;
    typename Rows::Layout rows;
    typename Cut::Layout cut;
  };

  // Lane n has the open slots of the tile's queries n, n + 32, and so on.
  using OpenSlots = Pack<uint32, (SIXTEENS + 1) / 2>;

  // A lane's upper bounds for its eight slots, with its quad's query in one eight of the tile.
  using Bounds = Pack<float, 8>;

  static DEVICE Bounds upper_bounds(const TileSums<SIXTEENS>& sums, int eight, QueryParts query,
                                    const Pack<RowBound, 8>& rows) {
    return generate<8>([&](int k) {
      const auto four = bit_cast<Pack<float, 4>>(sums.at[eight / 2].at[k % 4]);
      const RowBound& row = rows.at[k];
      return fmaf(four.at[eight % 2 * 2 + k / 4], row.step,
                  fmaf(query.rest, row.error, fmaf(query.along, row.along, row.slack)));
    });
  }

  static DEVICE Bounds with_exceptions(const Bounds& bounds, uint32 open, uint32 unbounded) {
    return generate<8>([&](int k) {
      const uint32 bit = 1u << slot_of_sum(k);
      return !(open & bit) ? -UNBOUNDED : unbounded & bit ? UNBOUNDED : bounds.at[k];
    });
  }

  // Passes a group's bounds to the Cut, 32 queries at a time, so that each lane ends with a query.
  static DEVICE void cut_group(const Layout& layout, char* out, const QueryParts* parts,
                               uint32 group, const TileSums<SIXTEENS>& sums, const RowBound& own,
                               const OpenSlots& open) {
    constexpr int EIGHTS = SIXTEENS > 1 ? 4 : 2;
    const auto rows = generate<8>([&](int k) {
      const int slot = slot_of_sum(k);
      return RowBound{from_lane(own.along, slot), from_lane(own.step, slot),
                      from_lane(own.error, slot), from_lane(own.slack, slot)};
    });
    const uint32 barred = __ballot_sync(~0u, own.is_barred);
    const uint32 unbounded = __ballot_sync(~0u, own.is_unbounded);
    const float slack = own.is_unbounded ? UNBOUNDED : own.slack;
    const float error = own.is_unbounded ? 0 : own.error;

#pragma unroll
    for (int first = 0; first < TILE_QUERIES; first += 32) {
      auto bounds = generate<EIGHTS>([&](int k) {
        return upper_bounds(sums, first / 8 + k, parts[first + 8 * k + own_quad()], rows);
      });
      const uint32 slots = open.at[first / 32] & ~barred;
      if (__any_sync(~0u, ~slots | unbounded)) {
        bounds = generate<EIGHTS>([&](int k) {
          return with_exceptions(bounds.at[k], from_lane(slots, 8 * k + own_quad()), unbounded);
        });
      }
      const auto summary = own_of_quad_totals(
          generate<4>([&](int k) { return Cut::summary_of(layout.cut, bounds.at[k % EIGHTS]); }));

      const uint32 in_tile = first + 8 * lane_in_quad() + own_quad();
      const uint32 query = layout.tiles.own() * TILE_QUERIES + in_tile;
      const float rest = parts[in_tile % TILE_QUERIES].rest;
      const auto margin_at = [&](int slot) {
        return fmaf(rest, from_lane(error, slot), from_lane(slack, slot));
      };
      const bool stores = in_tile < TILE_QUERIES && query < layout.tiles.queries;
      Cut::keep(out, layout.tiles.entry(query, group), stores, summary, margin_at);
    }
  }

  // `beside` is the centre of a plain table, or the factors of a sketch.
  static DEVICE void run(const Layout& layout, char* out, const char* rests, const char* parts,
                         const char* table, const char* beside, const char* kept,
                         const char* allowed) {
    const auto& matrix = layout.rows.table;
    const Places places = Places::of(kept, matrix.rows);
    const uint32 first_query = layout.tiles.own() * TILE_QUERIES;
    rests += first_query * layout.padded_width * sizeof(float16);
    parts += first_query * sizeof(QueryParts);
    if constexpr (IS_SHARED) {
      SharedCopies shared;
      parts = shared.add(parts, TILE_QUERIES * sizeof(QueryParts));
      rests = shared.add(rests, TILE_QUERIES * layout.padded_width * sizeof(float16));
      if (Rows::READS_CENTRE) beside = shared.add(beside, layout.padded_width * sizeof(float));
      __syncthreads();
    }
    Rows source = {layout.rows, beside};
    layout.tiles.for_each_group(places, first_query, [&](uint32 group) {
      const OpenSlots open = generate<(SIXTEENS + 1) / 2>([&](int k) {
        return layout.tiles.open_slots(places, allowed, first_query + 32 * k + own_lane(), group);
      });
      const uint32 own_row = places.row(group * GROUP + own_lane());
      const auto rows = generate<4>(
          [&](int k) { return matrix.row(table, from_lane(own_row, 4 * own_quad() + k)); });
      TileSums<SIXTEENS> sums;
      const RowBound own = source.template multiply<SIXTEENS, RUNS>(sums, rows, own_row, rests);
      cut_group(layout, out, reinterpret_cast<const QueryParts*>(parts), group, sums, own, open);
    });
  }
};
