// The body of every ElementwiseKernel. CuPy does the indexing and hands over items that each
// carry WIDTH elements. An op has apply(...), which takes one element of each input.
#include "packs.cuh"

template <class Op, class Result, int WIDTH, class... Inputs>
struct Elementwise {
  using Results = Pack<Result, WIDTH>;

  static DEVICE Results compute(const typename Inputs::Loaded&... inputs) {
    return generate<WIDTH>(
        [&](int k) { return convert<Result>(Op::apply(inputs.at[k % Inputs::width]...)); });
  }

  template <class Out, class... Items>
  static DEVICE void run(Out& out, const Items&... items) {
    store(reinterpret_cast<char*>(&out), compute(unpack<Inputs>(items)...));
  }

  // Masked results are 0, or with KEEP what `out` held.
  template <class Mask, bool KEEP, class Out, class MaskItem, class... Items>
  static DEVICE void run_masked(Out& out, const MaskItem& mask_item, const Items&... items) {
    const auto mask = unpack<Mask>(mask_item);
    const auto held = load<Results>(reinterpret_cast<char*>(&out), KEEP);
    const auto results = compute(unpack<Inputs>(items)...);
    store(reinterpret_cast<char*>(&out), generate<WIDTH>([&](int k) {
            return mask.at[k % Mask::width] ? results.at[k] : held.at[k];
          }));
  }
};

struct Copy {
  template <class T>
  static DEVICE T apply(T x) { return x; }
};
