// The body of every ElementwiseKernel. An op has apply(...), which takes one element of each input.
#include "runtime/packs.cuh"

// Where an operand's elements lie, as the output's elements are taken in memory order.
enum Access {
  PACKED,    // in the output's order, and aligned for wide loads
  SHIFTED,   // in the output's order, but not aligned for wide loads
  REPEATED,  // each of `count` elements comes `repeat` times in a row, and then they start again
  TILED,     // each run of `count` elements comes `repeat` times in a row
  SINGLE     // one element is broadcast to the whole output
};

template <class T, Access ACCESS>
struct Flat {
  using Element = T;
  const void* data;
  uint64 repeat, count;

  DEVICE char* address(uint64 index) const { return (char*)data + index * sizeof(T); }

  template <int WIDTH>
  DEVICE Pack<T, WIDTH> read(uint64 first) const {
    if constexpr (ACCESS == PACKED) {
      return load<Pack<T, WIDTH>>(address(first));
    } else if constexpr (ACCESS == REPEATED) {
      const uint64 run = first / repeat;
      uint64 index = run % count;
      int left = min(repeat - (first - run * repeat), uint64(WIDTH));
      const int each = min(repeat, uint64(WIDTH));
      T element = load<T>(address(index));
      if (left == WIDTH) return generate<WIDTH>([&](int) { return element; });
      return generate<WIDTH>([&](int) {
        if (left-- == 0) {
          left = each - 1;
          index = index + 1 == count ? 0 : index + 1;
          element = load<T>(address(index));
        }
        return element;
      });
    } else if constexpr (ACCESS == TILED) {
      const uint64 run = first / count, tile = run / repeat;
      uint64 within = first - run * count, runs_left = repeat - (run - tile * repeat);
      const char* start = address(tile * count);
      const char* next = start + within * sizeof(T);
      if (within + WIDTH <= count && uint64(next) % sizeof(Word<Pack<T, WIDTH>>) == 0) {
        return load<Pack<T, WIDTH>>(next);
      }
      return generate<WIDTH>([&](int) {
        if (within == count) {
          within = 0;
          if (--runs_left == 0) runs_left = repeat, start += count * sizeof(T);
        }
        return load<T>(start + within++ * sizeof(T));
      });
    } else {
      return generate<WIDTH>(
          [&](int k) { return load<T>(address(ACCESS == SINGLE ? 0 : first + k)); });
    }
  }

  template <int WIDTH>
  DEVICE void write(uint64 first, const Pack<T, WIDTH>& values) const {
    if constexpr (ACCESS == PACKED) {
      store(address(first), values);
    } else {
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) store(address(first + k), values.at[k]);
    }
  }
};

template <class Op, int WIDTH, class Out, class... Inputs>
struct Elementwise {
  template <int N>
  static DEVICE auto apply(const Pack<typename Inputs::Element, N>&... packs) {
    return generate<N>(
        [&](int k) { return convert<typename Out::Element>(Op::apply(packs.at[k]...)); });
  }

  // Thread number `pack` takes WIDTH consecutive elements, of `size` in all.
  static DEVICE void run(uint64 pack, uint64 size, Out out, Inputs... inputs) {
    const uint64 first = pack * WIDTH;
    if (first + WIDTH <= size) {
      out.write(first, apply<WIDTH>(inputs.template read<WIDTH>(first)...));
      return;
    }
#pragma unroll 1
    for (uint64 index = first; index < size; ++index) {
      out.write(index, apply<1>(inputs.template read<1>(index)...));
    }
  }
};

struct Copy {
  template <class T>
  static DEVICE T apply(T x) {
    return x;
  }
};

template <class Op>
struct ZeroUnless {
  template <class... Elements>
  static DEVICE auto apply(bool wanted, Elements... elements) {
    const auto result = Op::apply(elements...);
    return wanted ? result : decltype(result){};
  }
};

template <class Op>
struct KeepUnless {
  template <class Held, class... Elements>
  static DEVICE Held apply(bool wanted, Held held, Elements... elements) {
    const Held result = convert<Held>(Op::apply(elements...));
    return wanted ? result : held;
  }
};
