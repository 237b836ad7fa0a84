// Prepares the queries for the scan in rough.cuh.
//
// Each query is normalised, and split into its part along a unit vector (the *centre*) and the
// *rest*. Only the rest is rounded to float16, so queries that lie near the centre lose the least.
#include "search/tiles.cuh"
#include "templates/lanes.cuh"
#include "templates/moments.cuh"

// The rest is multiplied by this, to keep its small elements above the subnormals of float16.
[[maybe_unused]] constexpr float REST_SCALE = 1 << 14;

struct alignas(8) QueryParts {
  float along, rest;  // the signed length along the centre, and the length of the rest
};

// A warp splits each query. `Centre` is a Matrix of one row, which need not be a unit vector.
template <class Queries, class Centre, bool IS_COSINE>
struct SplitQueries {
  struct Layout {
    Queries queries;
    Centre centre;
    int64 padded_width;
    int64 tile_queries;
    int64 lane_fours;  // how many runs of 4 elements a lane of the scan reads in one load
  };

  // The byte offset for four terms of a query's rest, which are stored as two Halves 8 bytes apart.
  // The rests lie in the order that the scan loads them: by tile, step of 16 terms, 16 queries and
  // lane.
  static DEVICE int64 offset(const Layout& layout, uint32 query, uint32 four) {
    const uint32 size = layout.tile_queries, fours = layout.lane_fours;
    const uint32 run = four / fours, step = run / 4 * fours + four % fours;
    const uint32 in_tile = query % size, lane = in_tile % 8 * 4 + run % 4;
    const int64 tile = int64(query - in_tile) * layout.padded_width * sizeof(float16);
    return tile + ((step * size + in_tile) / 16 * 32 + lane) * 16 + in_tile % 16 / 8 * 4;
  }

  // A query whose scores can't be bounded is taken as zero, which makes every row a candidate.
  static DEVICE bool is_bounded(const Moments<float64>& sums, const Length<float64>& length) {
    const float64 inverse = length.scale * length.inverse;
    return isfinite(sums.x.total) && (IS_COSINE || (inverse > 0x1p-40 && inverse < 0x1p40));
  }

  static DEVICE void run(const Layout& layout, char* rests, char* parts, char* unit_centre,
                         const char* queries, const char* centre) {
    const uint32 query = blockIdx.x * BLOCK_WARPS + threadIdx.x / 32;
    if (query >= layout.queries.rows) return;
    const char* own = layout.queries.row(queries, query);
    const auto x_at = [&](int first) {
      return Queries::elements(layout.queries.template read<4>(own, first));
    };
    const auto y_at = [&](int first) {
      return Centre::elements(layout.centre.template read<4>(centre, first));
    };

    Moments<float64> sums{};
    for (int first = 4 * own_lane(); first < layout.padded_width; first += 4 * 32) {
      sums = sums + Moments<float64>::of(x_at(first), y_at(first));
    }
    sums = add_within_warp(sums, 32);
    const auto pair = Geometry<float64>::of(sums);
    const bool has_query = is_bounded(sums, pair.x), has_centre = isfinite(sums.y.total);
    const float along = has_query && has_centre ? pair.cosine : 0;

    float64 squares = 0;
    for (int first = 4 * own_lane(); first < layout.padded_width; first += 4 * 32) {
      const auto x = x_at(first);
      const auto y = y_at(first);
      const auto unit =
          generate<4>([&](int k) -> float { return has_centre ? pair.y.unit(y.at[k]) : 0; });
      const auto rest = generate<4>([&](int k) {
        return has_query ? pair.x.unit(x.at[k]) - float64(along) * unit.at[k] : 0;
      });
      squares += dot_as<float64>(rest, rest);
      const auto scaled = generate<4>([&](int k) { return float(rest.at[k]) * REST_SCALE; });
      char* out = rests + offset(layout, query, first / 4);
      store(out, round_to_halves(scaled.at[0], scaled.at[1]));
      store(out + 8, round_to_halves(scaled.at[2], scaled.at[3]));
      if (query == 0) store(unit_centre + first * sizeof(float), unit);
    }
    const float rest = sqrt(add_within_warp(squares, 32));
    if (own_lane() == 0) store(parts + query * sizeof(QueryParts), QueryParts{along, rest});
  }
};
