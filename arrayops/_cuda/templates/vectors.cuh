// Ops that reduce each vector and then map its elements, for rows and for columns.
//
// Such an op is an op for reduce.cuh. Its Result holds one vector's "factors": what the map needs
// to know about the vector, such as its length. The op also has:
//   INPUTS         How many of its operands are inputs. The rest are outputs, which fold ignores.
//   apply<K>(...)  An element of output K, given the factors and that element of every operand.
#include "templates/reduce.cuh"

template <int K, class First, class... Rest>
DEVICE auto argument(First first, Rest... rest) {
  if constexpr (K == 0) {
    return first;
  } else {
    return argument<K - 1>(rest...);
  }
}

// Where the mask is false, output K is 0, or keeps what it held if entry K of KEEPS is true.
template <class Op, bool... KEEPS>
struct MaskedMap : Masked<Op> {
  static constexpr int INPUTS = Op::INPUTS + 1;

  template <int K, class X, class... Others>
  static DEVICE auto apply(const typename Op::Result& factors, X x, bool keep, Others... others) {
    using Out = decltype(argument<Op::INPUTS + K>(x, others...));
    const Out held = argument<K>(KEEPS...) ? argument<Op::INPUTS + K>(x, others...) : Out{};
    const Out result = convert<Out>(Op::template apply<K>(factors, x, others...));
    return keep ? result : held;
  }
};

// If GIVEN, an earlier reduction has written the factors to `stored`. Otherwise a vector is at most
// one batch for each of its lanes, so it is read once and held in registers, and its factors are
// written to `stored` unless that is null. SHORT rows are written through store_short_row.
template <class Pass, bool GIVEN, bool SHORT>
struct MapVectors;

template <bool GIVEN, bool SHORT, class Op, int BYTES, Direction DIRECTION, int WIDTH, int UNROLL,
          int RESULTS, int LANES, bool ONE_BATCH, int RANK, class... Operands>
struct MapVectors<
    Reduce<Op, BYTES, DIRECTION, WIDTH, UNROLL, RESULTS, LANES, ONE_BATCH, RANK, Operands...>,
    GIVEN, SHORT> {
  using Pass =
      Reduce<Op, BYTES, DIRECTION, WIDTH, UNROLL, RESULTS, LANES, ONE_BATCH, RANK, Operands...>;
  using Layout = typename Pass::Layout;
  using Work = typename Pass::Work;
  using Factors = Pack<typename Op::Result, RESULTS>;
  using Addresses = Pack<char*, sizeof...(Operands)>;
  static constexpr bool BY_ROW = Pass::BY_ROW;

  template <class Out, class... Elements>
  static DEVICE auto apply(const typename Op::Result& factors, Elements... elements) {
    return convert<typename Out::Element>(
        Op::template apply<Out::index - Op::INPUTS>(factors, elements...));
  }

  template <class In, class Batch>
  static DEVICE auto element(const Batch& batch, int step, int row, int k) {
    return batch.at[step].at[row % Pass::template ROWS_OF<In>].at[k % In::width];
  }

  // Writes an output's pack at this step of a row or, if SHORT, all the thread's packs of the row.
  template <class Out, class... Batches>
  static DEVICE void write(const Layout& layout, const Work& work, const Factors& factors,
                           char* address, int step, int row, const Batches&... batches) {
    if constexpr (Out::index >= Op::INPUTS) {
      const auto pack = [&](int step) {
        return generate<WIDTH>([&](int k) {
          return apply<Out>(factors.at[BY_ROW ? row : k],
                            element<Operands>(batches, step, row, k)...);
        });
      };
      if constexpr (SHORT) {
        store_short_row<LANES>(address - work.lane * sizeof(pack(0)),
                               ONE_BATCH ? LANES * UNROLL : layout.length / WIDTH,
                               work.slots_left - row * Pass::row_gap(), generate<UNROLL>(pack));
      } else {
        store(address, pack(step));
      }
    }
  }

  template <class Out, class... Elements>
  static DEVICE void write_edge(const Factors& factors, char* address, Elements... elements) {
    if constexpr (Out::index >= Op::INPUTS) store(address, apply<Out>(factors.at[0], elements...));
  }

  static DEVICE void map_edge(const Factors& factors, const Addresses& at,
                              typename Operands::Element... elements) {
    (write_edge<Operands>(factors, at.at[Operands::index], elements...), ...);
  }

  static DEVICE void map_edges(const Layout& layout, const Work& work, const Factors& factors,
                               const Addresses& rows) {
    Pass::for_each_edge(layout, work, [&](int64 edge) {
      const Addresses at = {
          {rows.at[Operands::index] + edge * Pass::template element_stride<Operands>(layout)...}};
      map_edge(factors, at, load<typename Operands::Element>(at.at[Operands::index])...);
    });
  }

  // Finishes the reduction and returns the factors to every lane.
  template <class Quick>
  static DEVICE Factors find_factors(const Layout& layout, const Work& work, Quick quick,
                                     const Addresses& vectors) {
    Pass::template add_edges<false>(layout, work, quick.at[0], vectors.at[Operands::index]...);
    const auto states =
        Pass::made_safe(layout, work, Pass::across_lanes(quick), vectors.at[Operands::index]...);
    if constexpr (BY_ROW) {
      return Pass::finish(layout, states);
    } else {
      __shared__ Factors of_slot[BLOCK_THREADS];
      if (work.lane == 0) of_slot[threadIdx.x] = Pass::finish(layout, states);
      __syncthreads();
      return of_slot[threadIdx.x];
    }
  }

  template <class... Batches>
  static DEVICE void map_batch(const Layout& layout, const Work& work, Factors& factors,
                               const Addresses& vectors, Addresses at, int steps_left,
                               const Batches&... batches) {
    if constexpr (!GIVEN)
      factors = find_factors(layout, work, Pass::fold_batch(batches...), vectors);
#pragma unroll
    for (int row = 0; row < (BY_ROW ? RESULTS : 1); ++row) {
      Addresses next = at;
#pragma unroll
      for (int step = 0; step < (SHORT ? 1 : UNROLL); ++step) {
        if (!SHORT && !Pass::is_present(work, steps_left, step, row)) break;
        // All the outputs of a step are written together, so that they share their arithmetic.
        (write<Operands>(layout, work, factors, next.at[Operands::index], step, row, batches...),
         ...);
        ((next.at[Operands::index] += Pass::template load_stride<Operands>(layout)), ...);
      }
      ((at.at[Operands::index] += layout.result_stride[Operands::index]), ...);
    }
  }

  template <class... Pointers>
  static DEVICE void run(const Layout& layout, char* stored, Pointers... operands) {
    const bool has_storage = stored != nullptr;
    const Work work = Pass::template find_work<!GIVEN>(layout, stored, operands...);
    const int64 stored_stride = layout.result_stride[Pass::OUT];
    Factors factors;
    if constexpr (GIVEN) {
      factors = generate<RESULTS>([&](int k) {
        return load<typename Op::Result>(stored + k * stored_stride,
                                         (BY_ROW ? k * Pass::row_gap() : 0) < work.slots_left);
      });
    }

    const Addresses vectors = {{operands...}};
    Pass::go_to_first_step(layout, work, operands...);
    int steps_left = work.steps - work.lane;
#pragma unroll 1
    do {
      const Addresses at = {{operands...}};
      map_batch(layout, work, factors, vectors, at, steps_left,
                Pass::template load_batch<Operands>(layout, work, operands, steps_left)...);
      steps_left -= work.lanes * UNROLL;
    } while (GIVEN && steps_left > 0);
    map_edges(layout, work, factors, vectors);

    if (!GIVEN && has_storage && work.lane == 0 && work.slots_left > 0) {
      Pass::write(stored, stored_stride, work.slots_left, factors);
    }
  }
};
