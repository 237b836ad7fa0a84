// One pass of a reduction over one axis, for rows and for columns. reduce.py plans the passes.
//
// An op has:
//   State      what is added up, with operator+. All-zero bits are its zero.
//   fold(...)  the State of a batch, given one Pack for each input. Zeros pad a short batch.
//   Result, finish(State)
#include "lanes.cuh"

template <class Op>
struct Masked : Op {
  template <class T, int N>
  static DEVICE auto fold(const Pack<T, N>& x, const Pack<bool, N>& keep) {
    return Op::fold(generate<N>([&](int k) { return keep.at[k] ? x.at[k] : T{}; }));
  }
};

// The op of every pass after the first, whose input is the partial States of the pass before.
template <class Op>
struct Partials : Op {
  template <int N>
  static DEVICE auto fold(const Pack<typename Op::State, N>& states) { return sum(states); }
};

// A slot is one position on the kept axes, and its lanes share out the steps of the reduced axis.
// With ROWS, loads of WIDTH elements and neighbouring threads run along the reduced axis.
// Otherwise they run along the innermost kept axis, and a slot covers WIDTH results.
template <class Op, int STATE_BYTES, bool ROWS, int WIDTH, int UNROLL, int RANK, class... Inputs>
struct Reduce {
  using State = typename Op::State;
  using Result = typename Op::Result;
  static_assert(sizeof(State) == STATE_BYTES);
  static constexpr int OUT = sizeof...(Inputs), RESULTS = ROWS ? 1 : WIDTH;

  struct Layout {           // strides are in bytes
    int64 steps;            // along the reduced axis
    int64 steps_per_part;   // each part of that axis has its own block
    int64 slots, tiles;     // a tile is the slots of one block
    int64 is_last;          // whether to write Results, or else partial States
    int64 part_stride;      // of the output
    int64 step_stride[OUT];
    int64 load_stride[OUT];  // from one load of a lane to its next
    int64 size[RANK];       // of the kept axes, innermost first
    int64 stride[RANK][OUT + 1];
  };

  template <class In>
  using Batch = Pack<typename In::Loaded, UNROLL>;

  template <class In>
  static DEVICE Batch<In> load_batch(char*& next, int64 stride, int steps_left, int lanes) {
    return generate<UNROLL>([&](int k) {
      const auto loaded = load<typename In::Loaded>(next, k * lanes < steps_left);
      next += stride;
      return loaded;
    });
  }

  // The elements of a batch that belong to one of the slot's results.
  template <class In>
  static DEVICE auto elements(const Batch<In>& batch, int result) {
    constexpr int EACH = WIDTH / RESULTS;
    return generate<UNROLL * EACH>(
        [&](int k) { return batch.at[k / EACH].at[(result + k % EACH) % In::width]; });
  }

  static DEVICE void add(Pack<State, RESULTS>& states, const Batch<Inputs>&... batches) {
#pragma unroll
    for (int k = 0; k < RESULTS; ++k) {
      states.at[k] = states.at[k] + Op::fold(elements<Inputs>(batches, k)...);
    }
  }

  template <class T>
  static DEVICE void write(char* address, int64 slot_stride, const Pack<T, RESULTS>& values) {
    using Vector = Pack<T, RESULTS>;
    if (RESULTS == 1 || (slot_stride == sizeof(Vector) && uint64(address) % sizeof(Word<Vector>) == 0)) {
      store(address, values);
    } else {
#pragma unroll
      for (int k = 0; k < RESULTS; ++k) store(address + k * (slot_stride / RESULTS), values.at[k]);
    }
  }

  template <class... Pointers>
  static DEVICE void run(const Layout& layout, char* out, Pointers... inputs) {
    const int lane = ROWS ? threadIdx.x : threadIdx.y, lanes = ROWS ? blockDim.x : blockDim.y;
    const uint32 part = blockIdx.x / uint32(layout.tiles);
    const int64 tile = blockIdx.x - part * uint32(layout.tiles);
    const int64 slot = ROWS ? tile * blockDim.y + threadIdx.y : tile * blockDim.x + threadIdx.x;

    int64 offset[OUT + 1] = {};
    int64 outer = slot;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const int64 position = axis == RANK - 1 ? outer : outer % layout.size[axis];
      outer /= layout.size[axis];
#pragma unroll
      for (int k = 0; k <= OUT; ++k) offset[k] += position * layout.stride[axis][k];
    }

    const int64 part_start = part * layout.steps_per_part;
    const int steps = slot < layout.slots ? min(layout.steps_per_part, layout.steps - part_start) : 0;
    ((inputs += offset[Inputs::index] + (part_start + lane) * layout.step_stride[Inputs::index]), ...);
    Pack<State, RESULTS> states{};
#pragma unroll 1
    for (int steps_left = steps - lane; steps_left > 0; steps_left -= lanes * UNROLL) {
      add(states, load_batch<Inputs>(inputs, layout.load_stride[Inputs::index], steps_left, lanes)...);
    }
    if constexpr (ROWS) {
      states.at[0] = add_across_x(states.at[0]);
    } else {
      add_across_y(states);
    }

    if (lane != 0 || slot >= layout.slots) return;
    out += offset[OUT] + part * layout.part_stride;
    if (layout.is_last) {
      write(out, layout.stride[0][OUT], generate<RESULTS>([&](int k) { return Op::finish(states.at[k]); }));
    } else {
      write(out, layout.stride[0][OUT], states);
    }
  }
};
