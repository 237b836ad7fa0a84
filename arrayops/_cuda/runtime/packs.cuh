// Packs: a few elements held in registers and moved to or from memory in wide words.
#include "runtime/numbers.cuh"

template <class T, int N>
struct Pack {
  T at[N];
};

template <int BYTES>
struct WordOf;
template <>
struct WordOf<1> {
  using Type = uint8;
};
template <>
struct WordOf<2> {
  using Type = uint16;
};
template <>
struct WordOf<4> {
  using Type = uint32;
};
template <>
struct WordOf<8> {
  using Type = uint2;
};
template <>
struct WordOf<16> {
  using Type = uint4;
};

// The widest word, up to 16 bytes, whose size divides that of T. `load` and `store` move a T in
// such words, so its address must be aligned for them.
template <class T>
using Word = typename WordOf<sizeof(T) % 16 ? int(sizeof(T) & (0 - sizeof(T))) : 16>::Type;

template <class T>
using Words = Pack<Word<T>, sizeof(T) / sizeof(Word<T>)>;

// If `present` is false, this reads no memory and returns all zero bits.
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

// load_once and store_once let the cache evict the data first, as it won't be needed again soon.
template <class T>
DEVICE T load_once(const char* address, bool present) {
  Words<T> words{};
#pragma unroll
  for (int k = 0; k < sizeof(T) / sizeof(Word<T>); ++k) {
    if (present) words.at[k] = __ldcs(reinterpret_cast<const Word<T>*>(address) + k);
  }
  return bit_cast<T>(words);
}

template <class T>
DEVICE void store_once(char* address, const T& value) {
  const auto words = bit_cast<Words<T>>(value);
#pragma unroll
  for (int k = 0; k < sizeof(T) / sizeof(Word<T>); ++k) {
    __stcs(reinterpret_cast<Word<T>*>(address) + k, words.at[k]);
  }
}

// To save registers, the compiler may put off a load until earlier ones have arrived, and then the
// thread waits for memory twice. The compiler moves no load past this loop, which never runs
// because blockIdx.y is always 0.
DEVICE void finish_issuing_loads() {
#pragma unroll 1
  for (uint32 left = blockIdx.y; left > 0; --left) __threadfence_block();
}

// Returns the pack of f(0), ..., f(N - 1).
template <int N, class F>
DEVICE auto generate(F f) {
  Pack<decltype(f(0)), N> pack;
#pragma unroll
  for (int k = 0; k < N; ++k) pack.at[k] = f(k);
  return pack;
}

// Loads 16 bytes from an address of any alignment. It also reads up to 16 bytes on either side.
template <class T>
DEVICE T load_shifted(const char* address, bool present) {
  const uint32 offset = uint64(address) % 16;
  const auto around = load<Pack<uint32, 8>>(address - offset, present);
  const auto by_8 =
      generate<6>([&](int k) { return offset & 8 ? around.at[k + 2] : around.at[k]; });
  const auto by_4 = generate<5>([&](int k) { return offset & 4 ? by_8.at[k + 1] : by_8.at[k]; });
  return bit_cast<T>(
      generate<4>([&](int k) { return __funnelshift_r(by_4.at[k], by_4.at[k + 1], 8 * offset); }));
}

template <class T, int N>
DEVICE Pack<T, N> operator+(const Pack<T, N>& a, const Pack<T, N>& b) {
  return generate<N>([&](int k) -> T { return a.at[k] + b.at[k]; });
}

template <class To, class From, int N>
DEVICE Pack<To, N> convert_each(const Pack<From, N>& pack) {
  return generate<N>([&](int k) { return convert<To>(pack.at[k]); });
}

// For floating types only. A float64 -0.0 counts as nonzero, as masking its sign would cost extra.
template <class T, int N>
DEVICE bool has_nonzero(const Pack<T, N>& pack) {
  using Piece = typename WordOf<sizeof(pack) % 4 ? sizeof(T) : 4>::Type;
  const auto pieces = bit_cast<Pack<Piece, sizeof(pack) / sizeof(Piece)>>(pack);
  uint32 bits = 0;
#pragma unroll
  for (const Piece piece : pieces.at) bits |= piece;
  constexpr uint32 SIGNS = sizeof(T) == 2 ? 0x80008000 : sizeof(T) == 4 ? 0x80000000 : 0;
  return (bits & ~SIGNS) != 0;
}

// Adds pairwise, so that the rounding error grows only with log N.
template <class T, int N>
DEVICE T sum(const Pack<T, N>& pack) {
  if constexpr (N == 1) {
    return pack.at[0];
  } else {
    constexpr int HALF = (N + 1) / 2;
    return sum(generate<HALF>([&](int k) -> T {
      return 2 * k + 1 < N ? pack.at[2 * k] + pack.at[(2 * k + 1) % N] : pack.at[2 * k];
    }));
  }
}

// The sum of a few elements as a Total. Bytes add up exactly in int32, which is much quicker.
template <class Total, class T, int N>
DEVICE Total sum_as(const Pack<T, N>& pack) {
  if constexpr (sizeof(T) == 1) {
    return convert<Total>(sum(convert_each<int32>(pack)));
  } else {
    return sum(convert_each<Total>(pack));
  }
}

template <class Total, class A, class B, int N>
DEVICE Total dot_as(const Pack<A, N>& a, const Pack<B, N>& b) {
  if constexpr (sizeof(A) == 1 && sizeof(B) == 1 && !same<Total, int32>) {
    return convert<Total>(dot_as<int32>(a, b));
  } else {
    constexpr int CHAIN = 8;
    return sum(generate<(N + CHAIN - 1) / CHAIN>([&](int chain) {
      const int first = chain * CHAIN;
      Total total = convert<Total>(a.at[first]) * convert<Total>(b.at[first]);
#pragma unroll
      for (int k = first + 1; k < first + CHAIN; ++k) {
        if (k < N) total = multiply_add(convert<Total>(a.at[k]), convert<Total>(b.at[k]), total);
      }
      return total;
    }));
  }
}
