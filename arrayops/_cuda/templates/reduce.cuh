// One pass of a reduction over one axis, for rows and for columns. reduce.py plans the passes.
//
// An op has:
//   State               What is added up, with operator+. All-zero bits are its zero.
//   fold<CAREFUL>(...)  Returns the State of a batch, given one Pack for each input; zeros pad a
//                       short batch. Unless CAREFUL it may return a quicker kind of sum instead,
//                       which has is_safe() and as_careful() (see scaling.cuh).
//   Result              The output's element type, which finish(State, parameter) returns.
#include "templates/lanes.cuh"
#include "templates/scaling.cuh"

template <class T, int N>
DEVICE Pack<T, N> zero_unless(const Pack<bool, N>& keep, const Pack<T, N>& x) {
  if constexpr (sizeof(T) < 4 && N % 4 == 0) {
    // Whole words are masked at once, so that flags and narrow elements stay packed in registers.
    const auto flags = bit_cast<Pack<uint32, N / 4>>(keep);
    const auto words = bit_cast<Pack<uint32, N / 4 * sizeof(T)>>(x);
    return bit_cast<Pack<T, N>>(generate<N / 4 * sizeof(T)>([&](int k) {
      const uint32 four = flags.at[k / sizeof(T)];
      const uint32 top_bits = ((four & 0x7f7f7f7f) + 0x7f7f7f7f) | four;  // set in nonzero bytes
      uint32 mask, picks = 0x8888;  // an 8 makes `prmt` fill a byte with its source's top bit
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) picks |= (4 * k + byte) / sizeof(T) % 4 << 4 * byte;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(mask) : "r"(top_bits), "r"(picks));
      return words.at[k] & mask;
    }));
  } else {
    return generate<N>([&](int k) { return keep.at[k] ? x.at[k] : T{}; });
  }
}

// Gives an op a mask as its second input. Where the mask is false, the other inputs read as zero.
template <class Op>
struct Masked : Op {
  template <bool CAREFUL, class T, int N, class... Others>
  static DEVICE auto fold(const Pack<T, N>& x, const Pack<bool, N>& keep, const Others&... others) {
    return Op::template fold<CAREFUL>(zero_unless(keep, x), zero_unless(keep, others)...);
  }
};

// The op of every pass after the first, whose input is the partial States of the pass before.
template <class Op>
struct Partials : Op {
  template <bool CAREFUL, int N>
  static DEVICE auto fold(const Pack<typename Op::State, N>& states) {
    return sum(states);
  }
};

// How an input lies along the reduced axis.
enum class Along {
  STRIDED,
  DENSE,
  SHIFTED,  // dense, but its packs may be misaligned where those of input 0 are aligned
  CONSTANT
};

// Input number INDEX. One load brings WIDTH elements; WIDTH is 1 if the input is broadcast along
// the axis of the loads. A SHARED input is the same for every row.
template <int INDEX, class T, int WIDTH, bool SHARED, Along ALONG>
struct Input {
  static constexpr int index = INDEX, width = WIDTH;
  static constexpr bool shared = SHARED;
  static constexpr Along along = ALONG;
  using Element = T;

  template <int N>
  static DEVICE Pack<T, N> read(const char* address, bool present = true) {
    if constexpr (ALONG == Along::SHIFTED) {
      return load_shifted<Pack<T, N>>(address, present);
    } else {
      return load<Pack<T, N>>(address, present);
    }
  }
};

enum Direction {
  COLUMNS,     // loads, and neighbouring threads, run along the innermost kept axis
  ROWS,        // loads, and neighbouring threads, run along the reduced axis
  RAGGED_ROWS  // like ROWS, but a row may start and end anywhere in an aligned pack
};

// A slot is one position on the kept axes, or in COLUMNS a pack of WIDTH positions. The threads
// that share a slot are its lanes; LANES is as in lanes.cuh. A step is one load along the reduced
// axis, and a lane takes its steps in batches of UNROLL. Each thread works on RESULTS results: the
// columns of its pack, or rows that are blockDim.y apart. With ONE_BATCH, a row is exactly one
// batch for each lane, which saves counting steps.
template <class Op, int STATE_BYTES, Direction DIRECTION, int WIDTH, int UNROLL, int RESULTS,
          int LANES, bool ONE_BATCH, int RANK, class... Inputs>
struct Reduce {
  using State = typename Op::State;
  static_assert(sizeof(State) == STATE_BYTES);
  static constexpr int OUT = sizeof...(Inputs);
  static constexpr bool BY_ROW = DIRECTION != COLUMNS;
  static constexpr int STEP = BY_ROW ? WIDTH : 1;  // elements of the reduced axis in one load
  // Whole packs at each end of a row that are read as edges, so that shifted loads stay in the row.
  static constexpr int MARGIN = ((Inputs::along == Along::SHIFTED) || ...);

  struct Layout {                  // strides are in bytes, and the output's come last
    int64 length;                  // of the reduced axis, in elements
    int64 steps_per_part;          // the reduced axis is cut into parts, each with its own blocks
    int64 slots, tiles;            // a tile is the slots that one block takes
    int64 is_last;                 // whether to write Results, or else partial States
    int64 part_stride;             // from one part's States to the next's, in the output
    float64 parameter;             // passed to Op::finish
    int64 element_stride[OUT];     // along the reduced axis
    int64 load_stride[OUT];        // from one load of a lane to its next
    int64 result_stride[OUT + 1];  // from one result of a thread to its next
    int64 size[RANK];              // of the kept axes, innermost first
    int64 stride[RANK][OUT + 1];
  };

  static DEVICE int row_gap() { return LANES ? BLOCK_THREADS / max(LANES, 1) : blockDim.y; }

  // Returns a compile-time stride where it can, as the arithmetic saved matters for short rows.
  template <class In>
  static DEVICE int64 element_stride(const Layout& layout) {
    const int64 known = In::along == Along::CONSTANT ? 0 : sizeof(typename In::Element);
    return In::along == Along::STRIDED ? layout.element_stride[In::index] : known;
  }

  template <class In>
  static DEVICE int64 load_stride(const Layout& layout) {
    const bool is_known = In::along == Along::CONSTANT || (LANES && In::along != Along::STRIDED);
    return is_known ? LANES * STEP * element_stride<In>(layout) : layout.load_stride[In::index];
  }

  // What one thread has to do.
  struct Work {
    int lane, lanes;
    int slots_left;   // slots from the thread's own to the last, capped to fit an int
    int64 start;      // the first element of the thread's part
    int steps;        // steps in that part, for all lanes together
    int head, edges;  // counts of elements: before the first step, and outside all steps
  };

  template <class In>
  static constexpr int ROWS_OF = BY_ROW && !In::shared ? RESULTS : 1;
  template <class In>
  using Loaded = Pack<typename In::Element, In::width>;
  template <class In>
  using Batch = Pack<Pack<Loaded<In>, ROWS_OF<In>>, UNROLL>;

  static DEVICE bool is_present(const Work& work, int steps_left, int step, int row) {
    return (ONE_BATCH || step * work.lanes < steps_left) && row * row_gap() < work.slots_left;
  }

  template <class In>
  static DEVICE Batch<In> load_batch(const Layout& layout, const Work& work, char*& next,
                                     int steps_left) {
    const auto load_rows = [&](int step) {
      return generate<ROWS_OF<In>>([&](int row) {
        return In::template read<In::width>(next + row * layout.result_stride[In::index],
                                            is_present(work, steps_left, step, row));
      });
    };
    const auto first = load_rows(0);
    return generate<UNROLL>([&](int step) {
      auto rows = first;
      if (step > 0 && In::along != Along::CONSTANT) rows = load_rows(step);
      if (In::along == Along::CONSTANT && !is_present(work, steps_left, step, 0)) rows = {};
      next += load_stride<In>(layout);
      return rows;
    });
  }

  // The elements of a batch that belong to one of the thread's results.
  template <class In>
  static DEVICE auto elements(const Batch<In>& batch, int result) {
    return generate<UNROLL * STEP>([&](int k) {
      return batch.at[k / STEP].at[result % ROWS_OF<In>].at[(BY_ROW ? k : result) % In::width];
    });
  }

  static DEVICE auto fold_batch(const Batch<Inputs>&... batches) {
    finish_issuing_loads();
    return generate<RESULTS>(
        [&](int k) { return Op::template fold<false>(elements<Inputs>(batches, k)...); });
  }

  // Calls f with the position of each of the thread's edges: the elements that no step covers.
  template <class F>
  static DEVICE void for_each_edge(const Layout& layout, const Work& work, F f) {
    if constexpr (DIRECTION == RAGGED_ROWS) {
#pragma unroll 1
      for (int edge = work.lane; edge < work.edges; edge += work.lanes) {
        f(edge < work.head ? edge : layout.length - work.edges + edge);
      }
    }
  }

  template <bool CAREFUL, class Total, class... Pointers>
  static DEVICE void add_edges(const Layout& layout, const Work& work, Total& total,
                               Pointers... inputs) {
    for_each_edge(layout, work, [&](int64 edge) {
      total = total + Op::template fold<CAREFUL>(load<Pack<typename Inputs::Element, 1>>(
                          inputs + edge * element_stride<Inputs>(layout))...);
    });
  }

  template <class... Pointers>
  static DEVICE void go_to_first_step(const Layout& layout, const Work& work, Pointers&... inputs) {
    ((inputs += (work.start + work.lane * STEP) * element_stride<Inputs>(layout)), ...);
  }

  // Adds up the totals of a slot's lanes. In COLUMNS, only lane 0 gets the complete sums.
  template <class T, int N>
  static DEVICE Pack<T, N> across_lanes(const Pack<T, N>& totals) {
    if constexpr (BY_ROW) {
      return add_across_x<LANES>(totals);
    } else {
      return add_across_y(totals);
    }
  }

  template <class... Pointers>
  static DEVICE auto add_up_quickly(const Layout& layout, const Work& work, Pointers... inputs) {
    decltype(fold_batch(Batch<Inputs>{}...)) totals{};
    add_edges<false>(layout, work, totals.at[0], inputs...);
    go_to_first_step(layout, work, inputs...);
    if constexpr (ONE_BATCH) {
      totals = fold_batch(load_batch<Inputs>(layout, work, inputs, 0)...);
    } else {
#pragma unroll 1
      for (int steps_left = work.steps - work.lane; steps_left > 0;
           steps_left -= work.lanes * UNROLL) {
        totals = totals + fold_batch(load_batch<Inputs>(layout, work, inputs, steps_left)...);
      }
    }
    return across_lanes(totals);
  }

  template <class In>
  static DEVICE auto load_step(const Layout& layout, char*& next) {
    const auto loaded = In::template read<(BY_ROW ? In::width : 1)>(next);
    next += load_stride<In>(layout);
    return generate<STEP>([&](int k) { return loaded.at[k % In::width]; });
  }

  // Adds up one result again with the careful fold, a step at a time. This is rarely needed, so it
  // isn't unrolled, which would cost registers and compile time.
  template <class... Pointers>
  static DEVICE State add_up_carefully(const Layout& layout, const Work& work, int result,
                                       Pointers... inputs) {
    ((inputs += result * layout.result_stride[Inputs::index]), ...);
    Pack<State, 1> total{};
    add_edges<true>(layout, work, total.at[0], inputs...);
    go_to_first_step(layout, work, inputs...);
    int steps_left = !BY_ROW || result * row_gap() < work.slots_left ? work.steps - work.lane : 0;
#pragma unroll 1
    while (steps_left > 0) {
      State batch{};
#pragma unroll 1
      for (int k = 0; k < UNROLL && steps_left > 0; ++k, steps_left -= work.lanes) {
        batch = batch + Op::template fold<true>(load_step<Inputs>(layout, inputs)...);
      }
      total.at[0] = total.at[0] + batch;
    }
    return across_lanes(total).at[0];
  }

  // Returns the quick totals as States. If any is unsafe, all are added up again carefully.
  template <class Quick, class... Pointers>
  static DEVICE Pack<State, RESULTS> made_safe(const Layout& layout, const Work& work,
                                               const Pack<Quick, RESULTS>& quick,
                                               Pointers... inputs) {
    if constexpr (same<Quick, State>) {
      return quick;
    } else {
      auto states = generate<RESULTS>([&](int k) { return quick.at[k].as_careful(); });
      if constexpr ((can_be_unsafe<typename Inputs::Element> || ...)) {
        bool unsafe = false;
#pragma unroll
        for (int k = 0; k < RESULTS; ++k) unsafe |= !quick.at[k].is_safe();
        if (BY_ROW ? any_across_x<LANES>(unsafe) : __syncthreads_or(unsafe && work.lane == 0)) {
#pragma unroll 1
          for (int result = 0; result < RESULTS; ++result) {
            const State state = add_up_carefully(layout, work, result, inputs...);
            // Shift the new state in: a run-time index would force the array out of registers.
            states = generate<RESULTS>(
                [&](int k) { return k + 1 < RESULTS ? states.at[(k + 1) % RESULTS] : state; });
            if (!BY_ROW) __syncthreads();
          }
        }
      }
      return states;
    }
  }

  static DEVICE auto finish(const Layout& layout, const Pack<State, RESULTS>& states) {
    return generate<RESULTS>([&](int k) { return Op::finish(states.at[k], layout.parameter); });
  }

  template <class T>
  static DEVICE void write(char* out, int64 stride, int slots_left,
                           const Pack<T, RESULTS>& values) {
    if (!BY_ROW && stride == sizeof(T) && uint64(out) % sizeof(Word<Pack<T, RESULTS>>) == 0) {
      store(out, values);
      return;
    }
#pragma unroll
    for (int k = 0; k < RESULTS; ++k) {
      if (!BY_ROW || k * row_gap() < slots_left) store(out + k * stride, values.at[k]);
    }
  }

  // Returns the thread's Work, and advances the pointers to its slot.
  template <bool IS_ONE_PART = ONE_BATCH, class... Pointers>
  static DEVICE Work find_work(const Layout& layout, char*& out, Pointers&... inputs) {
    const uint32 tiles = layout.tiles;
    const uint32 part = IS_ONE_PART || blockIdx.x < tiles ? 0 : blockIdx.x / tiles;
    const int64 tile = blockIdx.x - part * tiles;
    const int64 slot =
        BY_ROW ? tile * (row_gap() * RESULTS) + threadIdx.y : tile * blockDim.x + threadIdx.x;
    int64 outer = slot;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const int64 position = axis == RANK - 1 ? outer : outer % layout.size[axis];
      outer /= layout.size[axis];
      ((inputs += position * layout.stride[axis][Inputs::index]), ...);
      out += position * layout.stride[axis][OUT];
    }

    Work work{};
    work.lane = !BY_ROW ? threadIdx.y : LANES == 1 ? 0 : threadIdx.x;
    work.lanes = BY_ROW ? x_lanes<LANES>() : blockDim.y;
    work.slots_left = min(layout.slots - slot, int64(BLOCK_THREADS * RESULTS));
    if constexpr (DIRECTION == RAGGED_ROWS) {
      const int heads[] = {int((0 - uint64(inputs) / sizeof(typename Inputs::Element)) % WIDTH)...};
      work.head = min(int64(heads[0] + MARGIN * WIDTH), layout.length);
    }
    int64 steps = uint64(layout.length - work.head) / STEP;
    if (MARGIN && steps > 0) --steps;
    const int64 before = part * layout.steps_per_part;
    work.start = work.head + before * STEP;
    if (work.slots_left > 0) {
      work.steps = IS_ONE_PART ? steps : min(layout.steps_per_part, steps - before);
      work.edges = part == 0 ? layout.length - steps * STEP : 0;
    }
    out += part * layout.part_stride;
    return work;
  }

  template <class... Pointers>
  static DEVICE void run(const Layout& layout, char* out, Pointers... inputs) {
    const Work work = find_work(layout, out, inputs...);
    const auto states = made_safe(layout, work, add_up_quickly(layout, work, inputs...), inputs...);
    if (work.lane != 0 || work.slots_left <= 0) return;
    if (layout.is_last) {
      write(out, layout.result_stride[OUT], work.slots_left, finish(layout, states));
    } else {
      write(out, layout.result_stride[OUT], work.slots_left, states);
    }
  }
};
