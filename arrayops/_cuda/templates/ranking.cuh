// Floating values as unsigned keys, for finding the largest.
#include "runtime/packs.cuh"

// Keys sort in the order of their values. NaN has the largest key, and 0.0 and -0.0 share one.
// No value has the key 0.
DEVICE uint32 key_of(float32 value) {
  const uint32 bits = bit_cast<uint32>(value + float32{});
  return isnan(plain(value)) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE uint64 key_of(float64 value) {
  const uint64 bits = bit_cast<uint64>(value + 0.0);
  return isnan(value) ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
}

template <class Real>
using Key = decltype(key_of(Real{}));

template <class Real>
DEVICE Real value_of(Key<Real> key) {
  constexpr auto SIGN = Key<Real>(1) << (8 * sizeof(Real) - 1);
  return bit_cast<Real>(key & SIGN ? key ^ SIGN : ~key);
}

// A maximum that can be found like a sum: `+` gives the larger. All-zero bits are below any value.
template <class Real>
struct Largest {
  Key<Real> key;

  DEVICE Largest operator+(Largest other) const { return {max(key, other.key)}; }
};

// Like Largest, but it also keeps the value's index. Of equal values, the lower index wins.
struct Ranked {
  uint64 key, inverted_index;

  template <class Real>
  static DEVICE Ranked of(Real value, int64 index) {
    return {key_of(value), ~uint64(index)};
  }

  DEVICE int64 index() const { return ~inverted_index; }  // -1 if no value was added

  DEVICE bool operator<(const Ranked& other) const {
    return key != other.key ? key < other.key : inverted_index < other.inverted_index;
  }

  DEVICE Ranked operator+(const Ranked& other) const { return *this < other ? other : *this; }
};
