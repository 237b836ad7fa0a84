// Exact scores, from products in float64.
//
// A pair's terms are added in one order, whatever the shape of the tile, its place in it, and the
// layout of its vectors. So its score has the same bits in every search.
#include "search/tiles.cuh"
#include "templates/moments.cuh"

constexpr int STRETCH = 32;  // terms

// A lane's two sums of a product. One chain of additions is accurate enough for a float32 result.
// With IS_CAREFUL, each stretch is added to a total, and the rounding error starts the next
// stretch.
template <bool IS_CAREFUL>
struct Chains {
  double2 part, total;

  static DEVICE void carry(float64& part, float64& total) {
    const float64 sum = total + part, moved = sum - total;
    part = isfinite(sum) ? (total - (sum - moved)) + (part - moved) : 0;
    total = sum;
  }

  DEVICE void end_stretch() {
    if constexpr (IS_CAREFUL) {
      carry(part.x, total.x);
      carry(part.y, total.y);
    }
  }

  DEVICE float64 at(int column) const {
    const double2 sums = IS_CAREFUL ? total : part;
    return column ? sums.y : sums.x;
  }
};

// One side of a product, of which each quad reads one vector.
template <class Of, bool IS_CAREFUL, bool IS_COSINE>
struct Operand {
  static constexpr bool IS_SCALED = IS_COSINE && same<typename Of::Element, float64>;
  using Four = typename Of::template Bits<4>;

  const char* vector;
  float64 scale;
  Chains<IS_CAREFUL> squares;

  // Only float64 elements have squares that can overflow, so only they need a pass to find a scale.
  static DEVICE Operand of(const Of& matrix, const char* vector) {
    int exponent = 0;
    if constexpr (IS_SCALED) {
#pragma unroll 4
      for (int64 first = 0; first < matrix.width; first += 16) {
        const Four four = matrix.template read<4>(vector, first + 4 * lane_in_quad());
        exponent = max(exponent, peak_exponent(Of::elements(four)));
      }
      exponent = max(exponent, __shfl_xor_sync(~0u, exponent, 1));
      exponent = max(exponent, __shfl_xor_sync(~0u, exponent, 2));
    }
    return {vector, scale_for<float64>(exponent), {}};
  }

  // The lane's share of the stretch that starts at `first`.
  DEVICE Pack<Four, STRETCH / 16> read(const Of& matrix, int64 first) const {
    return generate<STRETCH / 16>([&](int k) {
      return matrix.template read<4>(vector, first + 16 * k + 4 * lane_in_quad());
    });
  }

  DEVICE void prefetch(const Of& matrix, int64 first) const {
    const int64 column = first + STRETCH / 4 * lane_in_quad();
    if (column < matrix.width) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix.address(vector, column)));
    }
  }

  // Returns one term, and adds its square. Careful squares are added as products are, so that equal
  // vectors have a cosine of exactly 1.
  DEVICE float64 take(const Pack<Four, STRETCH / 16>& stretch, int index) {
    float64 term = convert<float64>(Of::elements(stretch.at[index / 4]).at[index % 4]);
    if constexpr (IS_SCALED) term *= scale;
    if constexpr (IS_COSINE && IS_CAREFUL) {
      add_products(squares.part, term, term);
    } else if constexpr (IS_COSINE) {
      squares.part.x = fma(term, term, squares.part.x);
    }
    return term;
  }

  // For a cosine: the sum of squares with IS_CAREFUL, and otherwise the inverse of the length.
  DEVICE float64 size() const {
    if constexpr (IS_CAREFUL) {
      return from_lane(squares.at(own_quad() % 2), 4 * own_quad() + own_quad() / 2);
    } else {
      const float64 total = add_within_quad(squares.at(0));
      return total == 0 ? 0 : rsqrt(total);
    }
  }
};

template <class Queries, class Table, class Score, bool IS_COSINE>
struct Exact {
  using Real = Score;
  static constexpr bool IS_CAREFUL = same<Real, float64>;

  Queries queries;
  Table table;
  float64 least;  // a score below this becomes NaN, which no search keeps

  DEVICE Real score(float64 product, float64 x_size, float64 y_size) const {
    if constexpr (IS_COSINE && IS_CAREFUL) {
      product = Moments<float64>{{x_size}, {y_size}, product}.cosine<true>();
    } else if constexpr (IS_COSINE) {
      product = clip_to_one(product * (x_size * y_size));
    }
    const Real rounded = convert<Real>(product) + Real{};  // which turns -0 into 0
    return convert<float64>(rounded) >= least ? rounded : not_a_number<Real>();
  }

  // Each quad brings EIGHTS queries and PRODUCTS rows, and reads AHEAD stretches of them at a time.
  // For each of the quad's queries, lane t gets the scores with the rows of quads 2t and 2t + 1.
  template <int AHEAD, int EIGHTS, int PRODUCTS>
  DEVICE auto scores(const Pack<const char*, EIGHTS>& own_queries,
                     const Pack<const char*, PRODUCTS>& own_rows) const {
    auto xs = generate<EIGHTS>([&](int k) {
      return Operand<Queries, IS_CAREFUL, IS_COSINE>::of(queries, own_queries.at[k]);
    });
    auto ys = generate<PRODUCTS>(
        [&](int k) { return Operand<Table, IS_CAREFUL, IS_COSINE>::of(table, own_rows.at[k]); });
    Pack<Pack<Chains<IS_CAREFUL>, PRODUCTS>, EIGHTS> sums{};

#pragma unroll 1
    for (int64 start = 0; start < table.width; start += AHEAD * STRETCH) {
      const auto x_bits = generate<AHEAD>([&](int n) {
        return generate<EIGHTS>([&](int k) { return xs.at[k].read(queries, start + n * STRETCH); });
      });
      const auto y_bits = generate<AHEAD>([&](int n) {
        return generate<PRODUCTS>([&](int k) {
          ys.at[k].prefetch(table, start + (n + max(AHEAD, 2)) * STRETCH);
          return ys.at[k].read(table, start + n * STRETCH);
        });
      });
      finish_issuing_loads();
#pragma unroll
      for (int n = 0; n < AHEAD; ++n) {
        if (start + n * STRETCH < table.width)
          add_stretch(sums, xs, ys, x_bits.at[n], y_bits.at[n]);
      }
    }

    const auto of_quad = generate<PRODUCTS>([&](int k) { return ys.at[k].size(); });
    const auto y_sizes = generate<2 * PRODUCTS>([&](int k) {
      return from_lane(of_quad.at[k % PRODUCTS], 8 * lane_in_quad() + k / PRODUCTS * 4);
    });
    return generate<EIGHTS>([&](int eight) {
      const float64 x_size = xs.at[eight].size();
      return generate<2 * PRODUCTS>([&](int k) {
        return score(sums.at[eight].at[k % PRODUCTS].at(k / PRODUCTS), x_size, y_sizes.at[k]);
      });
    });
  }

  template <int EIGHTS, int PRODUCTS, class Sums, class X, class Y, class XBits, class YBits>
  static DEVICE void add_stretch(Sums& sums, Pack<X, EIGHTS>& xs, Pack<Y, PRODUCTS>& ys,
                                 const XBits& x_bits, const YBits& y_bits) {
#pragma unroll
    for (int index = 0; index < STRETCH / 4; ++index) {
      const auto a = generate<EIGHTS>([&](int k) { return xs.at[k].take(x_bits.at[k], index); });
#pragma unroll
      for (int k = 0; k < PRODUCTS; ++k) {
        const float64 b = ys.at[k].take(y_bits.at[k], index);
        if constexpr (EIGHTS == 1) {
          add_products(sums.at[0].at[k].part, a.at[0], b);
        } else {
#pragma unroll
          for (int top = 0; top < EIGHTS; top += 2) {
            add_products(sums.at[top].at[k].part, sums.at[top + 1].at[k].part, a.at[top],
                         a.at[top + 1], b);
          }
        }
      }
    }
#pragma unroll
    for (int eight = 0; eight < EIGHTS; ++eight) {
      xs.at[eight].squares.end_stretch();
#pragma unroll
      for (auto& chains : sums.at[eight].at) chains.end_stretch();
    }
#pragma unroll
    for (Y& y : ys.at) y.squares.end_stretch();
  }

  // Each quad brings one query and one row, and all its lanes get their score.
  DEVICE Real score_of_pair(const char* query, const char* row) const {
    const auto two = scores<4>(Pack<const char*, 1>{{query}}, Pack<const char*, 1>{{row}}).at[0];
    const Real own = own_quad() % 2 ? two.at[1] : two.at[0];
    return Real{from_lane(plain(own), 4 * own_quad() + own_quad() / 2)};
  }
};

// Scores whole tiles, which costs far less per pair than scoring chosen pairs one by one.
//
// A `Cut` decides what is scored and stored. `wants` says whether a query takes part, and `claims`
// whether it needs a given group. `keep` gets a lane's scores for one query, with NaN for barred
// rows.
template <class Scorer, class Cut, int EIGHTS>
struct ExactScan {
  using Real = typename Scorer::Real;
  static constexpr int TILE_QUERIES = 8 * EIGHTS;

  struct Layout {
    Tiles tiles;
    Scorer scorer;
  };

  static DEVICE void run(const Layout& layout, char* out, const char* floors, const char* queries,
                         const char* table, const char* kept, const char* allowed) {
    const Tiles& tiles = layout.tiles;
    const Scorer& scorer = layout.scorer;
    const Cut cut = {out, floors};
    const uint32 first_query = tiles.own() * TILE_QUERIES, of_lane = first_query + own_lane();
    const bool is_wanted =
        own_lane() < TILE_QUERIES && of_lane < tiles.queries && cut.wants(of_lane);
    if (!__any_sync(~0u, is_wanted)) return;

    const Places places = Places::of(kept, scorer.table.rows);
    const auto own_queries = generate<EIGHTS>([&](int eight) {
      const uint32 query = first_query + 8 * eight + own_quad();
      return scorer.queries.row(queries, min(query, uint32(tiles.queries - 1)));
    });
    tiles.for_each_group(places, first_query, [&](uint32 group) {
      const bool is_claimed = is_wanted && cut.claims(of_lane, tiles.entry(of_lane, group));
      __syncwarp();
      if (!__any_sync(~0u, is_claimed)) return;
      const uint32 open = tiles.open_slots(places, allowed, of_lane, group);
      const auto own_rows = generate<4>(
          [&](int k) { return scorer.table.row(table, places.row(place_to_read(group, k))); });
      const auto scores = scorer.template scores<1>(own_queries, own_rows);
#pragma unroll
      for (int eight = 0; eight < EIGHTS; ++eight) {
        const uint32 query = first_query + 8 * eight + own_quad();
        const uint32 slots = from_lane(open, 8 * eight + own_quad());
        const auto own = generate<8>([&](int k) {
          return slots >> slot_of_sum(k) & 1 ? scores.at[eight].at[k] : not_a_number<Real>();
        });
        cut.keep(tiles.entry(query, group), query < tiles.queries, own);
      }
    });
  }
};
