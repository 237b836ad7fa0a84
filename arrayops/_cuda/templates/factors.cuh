// The inputs and outputs of a matrix product. A product takes the dot product of every row of one
// Factor with every row of another. The positions along a row are called its terms.
#include "runtime/packs.cuh"

// The RowNote or TermNote of an op that needs none.
struct NoNote {
  char unused;
};

// A matrix whose entries are worked out from an array's elements as they are read. Its Op has:
//   RowNote, TermNote                    Data on each row and each term, read from two more arrays.
//   entry(element, row_note, term_note)  One entry. Outside the matrix, all three arguments are
//                                        zero bits, and the entry must be 0.
//   multiplier(row_note)                 Scales a whole row. It is kept out of `entry` so that the
//                                        entries needn't be rounded.
template <class Operation, class Real, class In>
struct Factor {
  using Op = Operation;

  struct Layout {
    int64 first_row, rows, terms;
    int64 row_stride, term_stride;
    int64 is_packed;  // whether each row is made of whole, aligned packs of 8
  };

  Layout layout;
  const char *elements, *row_notes, *term_notes;

  DEVICE bool has(int64 row, int64 term) const { return row < layout.rows && term < layout.terms; }

  DEVICE const char* address(int64 row, int64 term) const {
    return elements + (layout.first_row + row) * layout.row_stride + term * layout.term_stride;
  }

  template <class Note>
  static DEVICE Note note(const char* notes, int64 index, bool present) {
    return load<Note>(notes + index * sizeof(Note), present && !same<Note, NoNote>);
  }

  DEVICE auto row_note(int64 row) const {
    return note<typename Op::RowNote>(row_notes, layout.first_row + row, row < layout.rows);
  }

  DEVICE auto term_note(int64 term) const {
    return note<typename Op::TermNote>(term_notes, term, term < layout.terms);
  }

  DEVICE Real entry(int64 row, int64 term) const {
    const In element = load<In>(address(row, term), has(row, term));
    return Op::entry(convert<Real>(element), row_note(row), term_note(term));
  }

  DEVICE Real multiplier(int64 row) const { return Op::multiplier(row_note(row)); }

  // Loads N packs of 8 elements of a row, which start at term `first` and every `gap` terms after.
  template <int N>
  DEVICE Pack<Pack<In, 8>, N> packs(int64 row, int64 first, int gap) const {
    const char* start = address(row, first);
    const int present = row < layout.rows ? min(layout.terms - first, int64(N * gap)) : 0;
    if (layout.is_packed) {
      return generate<N>([&](int n) {
        return load<Pack<In, 8>>(start + n * gap * sizeof(In), n * gap < present);
      });
    }
    return generate<N>([&](int n) {
      return generate<8>([&](int k) {
        return load<In>(start + (n * gap + k) * layout.term_stride, n * gap + k < present);
      });
    });
  }
};

// The output matrix of a product.
template <class Out>
struct Results {
  struct Layout {
    int64 rows, columns;
    int64 row_stride, column_stride;
    int64 is_packed;  // whether each row is made of whole, aligned packs of 4
    int64 clips;      // whether results are clipped to [-1, 1]
  };

  Layout layout;
  char* elements;

  DEVICE char* address(int64 row, int64 column) const {
    return elements + row * layout.row_stride + column * layout.column_stride;
  }

  DEVICE bool has(int64 row, int64 column) const {
    return row < layout.rows && column < layout.columns;
  }

  template <class Real>
  DEVICE Out finished(Real sum) const {
    return convert<Out>(layout.clips ? clip_to_one(sum) : sum);
  }

  // Does nothing if the position is outside the matrix.
  template <class Real>
  DEVICE void write(int64 row, int64 column, Real sum) const {
    if (has(row, column)) store(address(row, column), finished(sum));
  }
};

// Adds up a product whose terms were cut into parts. Each part's sums are a matrix in C order.
template <class Real, class Out>
struct AddParts {
  struct Layout {
    typename Results<Out>::Layout results;
    int64 parts;
    int64 tiles;  // blocks per row
  };

  static DEVICE void run(const Layout& layout, char* out, const char* parts) {
    const Results<Out> results = {layout.results, out};
    const uint32 group = blockIdx.x / uint32(layout.tiles);
    const int64 row = int64(group) * blockDim.y + threadIdx.y;
    const int64 first = int64(blockIdx.x - group * uint32(layout.tiles)) * blockDim.x * 4;
    const auto column = [&](int k) { return first + k * blockDim.x + threadIdx.x; };
    const int64 columns = layout.results.columns;
    Pack<float64, 4> totals{};
#pragma unroll 8
    for (int64 part = 0; part < layout.parts; ++part) {
      const char* own = parts + (part * layout.results.rows + row) * columns * sizeof(Real);
      totals = totals + convert_each<float64>(generate<4>([&](int k) {
                 return load<Real>(own + column(k) * sizeof(Real), results.has(row, column(k)));
               }));
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) results.write(row, column(k), convert<Real>(totals.at[k]));
  }
};

// Writes a Factor's entries, times their multipliers, as a dense matrix for cuBLAS. The matrix is
// row-major, or column-major if `by_column`, and threadIdx.x runs along its contiguous axis.
template <class Source>
struct WriteOut {
  struct Layout {
    typename Source::Layout source;
    int64 by_column;
    int64 tiles;  // blocks per row, or per column if `by_column`
  };

  static DEVICE void run(const Layout& layout, char* out, const char* elements,
                         const char* row_notes, const char* term_notes) {
    const Source source = {layout.source, elements, row_notes, term_notes};
    const uint32 group = blockIdx.x / uint32(layout.tiles);
    const int64 outer = int64(group) * blockDim.y + threadIdx.y;
    const int64 first = int64(blockIdx.x - group * uint32(layout.tiles)) * blockDim.x * 4;
    const auto inner = [&](int k) { return first + k * blockDim.x + threadIdx.x; };
    const auto row = [&](int k) { return layout.by_column ? inner(k) : outer; };
    const auto term = [&](int k) { return layout.by_column ? outer : inner(k); };
    const auto entries = generate<4>([&](int k) { return source.entry(row(k), term(k)); });
    const int64 length = layout.by_column ? layout.source.rows : layout.source.terms;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (!source.has(row(k), term(k))) continue;
      store(out + (outer * length + inner(k)) * sizeof(entries.at[k]),
            entries.at[k] * source.multiplier(row(k)));
    }
  }
};
