// The factors of the cosine matrix and of its gradient, as ops for factors.cuh.
#include "templates/repairs.cuh"
#include "templates/tensor_products.cuh"
#include "units.cu"

// The rows as unit vectors. Entries are only scaled by a power of two, which is exact, and the
// division by the length is left to the multiplier.
template <class Real>
struct UnitRows {
  using RowNote = Divisor<Real>;
  using TermNote = NoNote;

  static DEVICE Real entry(Real x, const RowNote& row, const TermNote&) { return x * row.scale; }
  static DEVICE Real multiplier(const RowNote& row) { return divide_or_zero(Real{1}, row.length); }
};

// The columns as unit vectors.
template <class Real>
struct UnitColumns {
  using RowNote = NoNote;
  using TermNote = Divisor<Real>;

  static DEVICE Real entry(Real x, const RowNote&, const TermNote& column) {
    return column.divide(x);
  }
  static DEVICE Real multiplier(const RowNote&) { return Real{1}; }
};

// The entries of `dout`, but 0 for a pair with a zero vector, whatever `dout` holds there.
template <class Real>
struct Weights {
  using RowNote = Divisor<Real>;
  using TermNote = Divisor<Real>;

  // Test the bits, as NVRTC 13 inverts a warp's vote on `is_zero` of a load that may be skipped.
  static DEVICE bool keeps(const Divisor<Real>& vector) {
    return has_nonzero(Pack<Real, 1>{vector.scale});
  }

  static DEVICE Real entry(Real dout, const RowNote& own, const TermNote& other) {
    return keeps(own) & keeps(other) ? dout : Real{};
  }
  static DEVICE Real multiplier(const RowNote&) { return Real{1}; }
};
