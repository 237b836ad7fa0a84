// Packs: a few elements held in registers and moved to or from memory in wide words.
#include "numbers.cuh"

template <class T, int N>
struct Pack {
  T at[N];
};

template <int BYTES> struct WordOf;
template <> struct WordOf<1> { using Type = uint8; };
template <> struct WordOf<2> { using Type = uint16; };
template <> struct WordOf<4> { using Type = uint32; };
template <> struct WordOf<8> { using Type = uint2; };
template <> struct WordOf<16> { using Type = uint4; };

// The widest word that a T divides into. Its address must be a multiple of that.
template <class T>
using Word = typename WordOf<sizeof(T) % 16 ? int(sizeof(T) & (0 - sizeof(T))) : 16>::Type;

template <class T>
using Words = Pack<Word<T>, sizeof(T) / sizeof(Word<T>)>;

// Reads as all zero bits unless `present`.
template <class T>
DEVICE T load(const char* address, bool present = true) {
  Words<T> words{};
  if (present) words = *reinterpret_cast<const Words<T>*>(address);
  return bit_cast<T>(words);
}

template <class T>
DEVICE void store(char* address, const T& value) {
  *reinterpret_cast<Words<T>*>(address) = bit_cast<Words<T>>(value);
}

// The pack of f(0), ..., f(N - 1).
template <int N, class F>
DEVICE auto generate(F f) {
  Pack<decltype(f(0)), N> pack;
#pragma unroll
  for (int k = 0; k < N; ++k) pack.at[k] = f(k);
  return pack;
}

template <class To, class From, int N>
DEVICE Pack<To, N> convert_each(const Pack<From, N>& pack) {
  return generate<N>([&](int k) { return convert<To>(pack.at[k]); });
}

// Merges pairwise, so that rounding error grows with log N. N is a power of two.
template <class T, int N, class F>
DEVICE T fold_pairwise(const Pack<T, N>& pack, F merge) {
  if constexpr (N == 1) {
    return pack.at[0];
  } else {
    static_assert(N % 2 == 0);
    return fold_pairwise(
        generate<N / 2>([&](int k) { return merge(pack.at[2 * k], pack.at[2 * k + 1]); }), merge);
  }
}

template <class T, int N>
DEVICE T sum(const Pack<T, N>& pack) {
  return fold_pairwise(pack, [](T a, T b) { return T(a + b); });
}

template <class T, int N>
DEVICE T dot(const Pack<T, N>& a, const Pack<T, N>& b) {
  constexpr int CHAIN = N < 4 ? N : 4;
  return sum(generate<N / CHAIN>([&](int chain) {
    T total = a.at[chain * CHAIN] * b.at[chain * CHAIN];
#pragma unroll
    for (int k = 1; k < CHAIN; ++k) {
      total = multiply_add(a.at[chain * CHAIN + k], b.at[chain * CHAIN + k], total);
    }
    return total;
  }));
}

// Input number INDEX of a kernel. A load brings WIDTH elements: as many as the kernel works on
// at once, or one that stands for them all because the input is broadcast.
template <int INDEX, class T, int WIDTH>
struct Input {
  static constexpr int index = INDEX, width = WIDTH;
  using Element = T;
  using Loaded = Pack<T, WIDTH>;
};

// The elements that an item of a CuPy-generated kernel carries, whatever type CuPy gave it.
template <class In, class Item>
DEVICE typename In::Loaded unpack(const Item& item) {
  static_assert(sizeof(Item) == sizeof(typename In::Loaded));
  return load<typename In::Loaded>(reinterpret_cast<const char*>(&item));
}
