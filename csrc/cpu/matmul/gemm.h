// The register tile, and the matrix product built from it: C = start + A B.
//
// A is read one word at a time, with any strides. B is read in panels, one cache line wide, so
// packed weights have the same layout on every instruction set, and a row-major matrix is panels
// too. B and `start` must be readable to the end of their last panel, unless `start` is C.
#pragma once

#include "cpu/simd/rows.h"

namespace seqext::cpu {
namespace {

// Memory that the code after a product will need, which the product loads a little of per tile.
// It then arrives while the multiply-adds are the limit, where a burst would only wait for it.
struct Prefetcher {
  const char *next = nullptr, *end = nullptr;
  int64_t per_tile = 0;

  Prefetcher() = default;
  Prefetcher(const void* first, int64_t bytes)
      : next(static_cast<const char*>(first)), end(next + bytes) {}

  SEQEXT_INLINE void fetch() {
    const int64_t bytes = min_of(per_tile, end - next);
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(next + i, 0, 2);
    next += bytes;
  }
};

template <class T>
struct Gemm {
  int64_t rows, columns, depth;
  const T* a;
  int64_t a_row, a_depth;
  const T* b;
  int64_t b_depth, b_panel;
  Matrix<T> c;
  Matrix<T> start = {};          // absent, C itself, or a bias with stride 0
  bool backwards = false;        // take the panels last to first
  const T* row_scale = nullptr;  // for Arithmetic::kScaled
  const T* column_scale = nullptr;
  int64_t c_panel = kLine<T>, start_panel = kLine<T>;
  Prefetcher* ahead = nullptr;
  const T* next_b = nullptr;  // the memory that the next product's first panel comes from
};

// How words are multiplied and summed; int16.h, int8.h and bfloat.h have the other kinds.
template <class T>
struct Floating {
  using Value = T;
  using Sum = Vec<T>;
  static constexpr bool kScaled = false;
  static constexpr int kSums = kRegisters * 3 / 4;
  static SEQEXT_INLINE Vec<T> broadcast(const T* word) { return splat(*word); }
  static SEQEXT_INLINE void add_product(Sum& sum, Vec<T> a, Vec<T> b) { sum += a * b; }
  static SEQEXT_INLINE Vec<T> value(Sum sum) { return sum; }
};

template <class Arithmetic>
class Tiles {
  using T = typename Arithmetic::Value;
  using V = Vec<T>;
  static constexpr int kPerPanel = kLine<T> / kLanes<T>;
  static constexpr int kMaxRows = min_of(6, Arithmetic::kSums / kPerPanel), kMaxPanels = 4;
  using Sum = typename Arithmetic::Sum;
  // A panel of this depth stays in the first-level cache while the rows of A pass over it, and a
  // block of A of this size in the second-level cache while the panels do.
  static constexpr int64_t kMaxDepth = 512, kMaxBlockBytes = 192 << 10;
  // A larger B is prefetched, and all the rows take each strip of its panels in turn.
  static constexpr int64_t kMaxSmallBytes = 24 << 10;

  static constexpr int panels_for(int rows) {
    return min_of(kMaxPanels, Arithmetic::kSums / kPerPanel / rows);
  }

  // Tiles of one size: `count` of them one under another, in each of `strips` side by side.
  struct Grid {
    int64_t row, count, panel, strips;
    // Two steps along the depth prefetch from here, and then move on by `prefetch_step` bytes.
    uintptr_t prefetch = 0, prefetch_step = 0;
  };

  static SEQEXT_INLINE V load_b(const T* b, int64_t b_panel, int vector) {
    return load(b + vector / kPerPanel * b_panel + vector % kPerPanel * kLanes<T>);
  }

  template <int kRows, int kVectors>
  static SEQEXT_INLINE void accumulate(Sum (&sums)[kRows][kVectors], const T* a, int64_t a_row,
                                       const T* b, int64_t b_panel) {
    // The shorter side stays in registers while the longer passes through one.
    constexpr bool kHoldRows = kRows < kVectors;
    V held[kHoldRows ? kRows : kVectors];
    SEQEXT_UNROLL
    for (int i = 0; i < (kHoldRows ? kRows : kVectors); ++i)
      held[i] = kHoldRows ? Arithmetic::broadcast(a + i * a_row) : load_b(b, b_panel, i);
    SEQEXT_UNROLL
    for (int j = 0; j < (kHoldRows ? kVectors : kRows); ++j) {
      const V passing = kHoldRows ? load_b(b, b_panel, j) : Arithmetic::broadcast(a + j * a_row);
      SEQEXT_UNROLL
      for (int i = 0; i < (kHoldRows ? kRows : kVectors); ++i)
        if constexpr (kHoldRows) {
          Arithmetic::add_product(sums[i][j], held[i], passing);
        } else {
          Arithmetic::add_product(sums[j][i], passing, held[i]);
        }
    }
  }

  // Returns the sums of one tile through `results`, as values of type T.
  template <int kRows, int kVectors>
  static SEQEXT_INLINE void multiply_tile(V (&results)[kRows][kVectors], const Gemm<T>& g,
                                          const T* a, const T* b, uintptr_t& prefetch,
                                          uintptr_t prefetch_step) {
    const int64_t a_row = g.a_row, a_depth = g.a_depth, b_depth = g.b_depth, b_panel = g.b_panel;
    Sum sums[kRows][kVectors] = {};
    const auto each_sum = [](auto body) SEQEXT_LAMBDA {
      SEQEXT_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) body(i / kVectors, i % kVectors);
    };
    const auto step = [&]() SEQEXT_LAMBDA {
      accumulate(sums, a, a_row, b, b_panel);
      a = opaque(a + a_depth), b = opaque(b + b_depth);
    };
    const auto two_steps = [&]() SEQEXT_LAMBDA {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch), 0, 2);
      prefetch += prefetch_step;
      step(), step();
    };
    if constexpr (requires { Arithmetic::kGroupWords; }) {
      typename Arithmetic::Integers memory[kRows][kVectors] = {},
                                    (*totals)[kVectors] = opaque(memory);
      for (int64_t groups = g.depth / Arithmetic::kGroupWords; groups--;) {
        each_sum([&](int r, int v) SEQEXT_LAMBDA {
          sums[r][v] = Arithmetic::start_group(load_b(b, b_panel, v));
        });
        b += b_depth;
        SEQEXT_UNROLL
        for (int k = 0; k < Arithmetic::kGroupWords; k += 2) two_steps();
        each_sum([&](int r, int v)
                     SEQEXT_LAMBDA { totals[r][v] += Arithmetic::finish_group(sums[r][v]); });
      }
      each_sum([&](int r, int v)
                   SEQEXT_LAMBDA { results[r][v] = __builtin_convertvector(totals[r][v], V); });
    } else {
      if (g.depth & 1) step();
      for (int64_t k = g.depth >> 1; k--;) two_steps();
      each_sum([&](int r, int v) SEQEXT_LAMBDA { results[r][v] = Arithmetic::value(sums[r][v]); });
    }
  }

  template <int kRows, int kPanels>
  static void run_grid(const Gemm<T>& g, const Grid& grid) {
    constexpr int kVectors = kPanels * kPerPanel;
    const int64_t a_row = g.a_row, b_panel = g.b_panel;
    const int64_t c_row = g.c.stride, start_row = g.start.stride;
    uintptr_t prefetch = grid.prefetch;
    const uintptr_t prefetch_step = grid.prefetch_step;
    for (int64_t panel = grid.panel, strips = grid.strips; strips--; panel += kPanels) {
      static const T kZeros[kLine<T>] = {};
      const int64_t start_panel = g.start ? g.start_panel : 0;
      const T* start = g.start ? g.start[grid.row] + panel * start_panel : kZeros;
      T* c = g.c[grid.row] + panel * g.c_panel;
      const T *a_first = g.a + grid.row * a_row, *const b_first = g.b + panel * b_panel;
      const int64_t column = panel * kLine<T>, left = g.columns - column;
      for (int64_t tile = 0; tile < grid.count; ++tile, a_first += kRows * a_row) {
        if (g.ahead) g.ahead->fetch();
        V sums[kRows][kVectors];
        multiply_tile(sums, g, a_first, b_first, prefetch, prefetch_step);
        if constexpr (Arithmetic::kScaled) {
          // Rounded here in every tile, so that a row's result doesn't depend on its batch.
          const T *row_scale = g.row_scale + grid.row + tile * kRows,
                  *column_scale = g.column_scale + column;
          SEQEXT_UNROLL
          for (int i = 0; i < kRows * kVectors; ++i) {
            V& sum = sums[i / kVectors][i % kVectors];
            sum = in_register(sum * load(column_scale + i % kVectors * kLanes<T>) *
                              row_scale[i / kVectors]);
          }
        }
        if (left < kPanels * kLine<T>) [[unlikely]] {
          V values[kRows * kVectors];
          SEQEXT_UNROLL
          for (int i = 0; i < kRows * kVectors; ++i) values[i] = sums[i / kVectors][i % kVectors];
          store_partial_tile(g, values, kRows, kVectors, left, c, start);
          c += kRows * c_row, start += kRows * start_row;
          continue;
        }
        const int64_t c_panel = g.c_panel;
        SEQEXT_UNROLL
        for (int r = 0; r < kRows; ++r, c = opaque(c + c_row), start = opaque(start + start_row)) {
          SEQEXT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const int p = v / kPerPanel, j = v % kPerPanel * kLanes<T>;
            store(c + p * c_panel + j, sums[r][v] + load(start + p * start_panel + j));
          }
        }
      }
    }
  }

  __attribute__((noinline)) static void store_partial_tile(const Gemm<T>& g, const V* values,
                                                           int rows, int vectors, int64_t columns,
                                                           T* c, const T* start) {
    const int64_t start_panel = g.start ? g.start_panel : 0, c_panel = g.c_panel;
    const int64_t c_row = g.c.stride, start_row = g.start.stride;
    each_vector<T>(columns, [&](uint64_t column, auto lanes) SEQEXT_LAMBDA {
      const int64_t p = column / kLine<T>, j = column % kLine<T>;
      for (int r = 0; r < rows; ++r)
        store(c + r * c_row + p * c_panel + j,
              values[r * vectors + column / kLanes<T>] +
                  load(start + r * start_row + p * start_panel + j, lanes),
              lanes);
    });
  }

  using GridFunction = void (*)(const Gemm<T>&, const Grid&);

  template <int kRows, int kPanels>
  static constexpr GridFunction get_function_if_it_fits() {
    if constexpr (kPanels <= panels_for(kRows)) return &run_grid<kRows, kPanels>;
    return nullptr;
  }

  template <size_t... kIndex>
  static GridFunction get_function(int rows, int panels, std::index_sequence<kIndex...>) {
    static constexpr GridFunction kFunctions[] = {
        get_function_if_it_fits<kIndex / kMaxPanels + 1, kIndex % kMaxPanels + 1>()...};
    return kFunctions[(rows - 1) * kMaxPanels + panels - 1];
  }

  static GridFunction get_function(int rows, int panels) {
    return get_function(rows, panels, std::make_index_sequence<kMaxRows * kMaxPanels>{});
  }

  // Cuts rows and panels evenly: 16 rows run as 6 + 5 + 5, where 6 + 6 + 4 would end on a tile
  // with too few sums to hide the latency of a multiply-add.
  static void block(const Gemm<T>& g, int64_t first_row, uint32_t rows) {
    const uint32_t tiles = divide_up(rows, kMaxRows), low = rows / tiles, tall = rows % tiles;
    const uint32_t panels = divide_up(g.columns, kLine<T>), most = panels_for(low + (tall > 0));
    const uint32_t strips = (panels + most - 1) / most;
    const uint32_t narrow = panels / strips, wide = panels % strips;
    if (Prefetcher* ahead = g.ahead; ahead && !ahead->per_tile)
      ahead->per_tile =
          min_of(round_up((ahead->end - ahead->next) / (strips * tiles) + 1, 64), 4096);
    const auto get_first_panel = [=](uint32_t strip) {
      return strip * narrow + min_of(strip, wide);
    };
    const auto run = [&](uint32_t strip, uint32_t count, const void* next,
                         uintptr_t step) SEQEXT_LAMBDA {
      const uint32_t width = narrow + (strip < wide);
      Grid grid{first_row, tall, get_first_panel(strip), count, uintptr_t(next), step};
      if (tall) get_function(low + 1, width)(g, grid);
      grid.row += tall * (low + 1), grid.count = tiles - tall;
      grid.prefetch += tall * (g.depth >> 1) * step;
      get_function(low, width)(g, grid);
    };
    if (panels * g.depth * 64 <= kMaxSmallBytes && !g.next_b) {
      if (wide) run(0, wide, g.b, 0);
      return run(wide, strips - wide, g.b, 0);
    }
    // Only a strip's first tile would read it from memory. With the prefetch, all tiles share that.
    const bool prefetches = tiles > 1 && g.b_depth == kLine<T>;
    const uintptr_t step = prefetches ? divide_up(2 * 64, tiles) : 0;
    for (uint32_t i = 0; i < strips; ++i) {
      const uint32_t strip = g.backwards ? strips - 1 - i : i;
      if (i + 1 == strips) return run(strip, 1, g.next_b ? g.next_b : g.b, g.next_b ? step : 0);
      run(strip, 1, g.b + get_first_panel(g.backwards ? strip - 1 : strip + 1) * g.b_panel, step);
    }
  }

 public:
  static void multiply(const Gemm<T>& whole) {
    if (!whole.rows || !whole.columns) return;
    // Where A is transposed, each step along the depth takes another of its lines.
    const int64_t max_depth = whole.a_depth == 1 ? kMaxDepth : kMaxDepth / 2;
    const int64_t bytes = whole.rows * whole.depth * sizeof(T);
    if (whole.rows <= kMaxRows || (whole.depth <= max_depth && bytes <= kMaxBlockBytes))
      return block(whole, 0, whole.rows);
    const int64_t step = divide_up(whole.depth, divide_up(whole.depth, max_depth));
    const int64_t blocks = divide_up(whole.rows * step * sizeof(T), kMaxBlockBytes);
    const int64_t block_rows = round_up(divide_up(whole.rows, blocks), kMaxRows);
    for (int64_t row = 0; row < whole.rows; row += block_rows) {
      Gemm<T> g = whole;
      for (int64_t k = 0; k < whole.depth; k += step, g.start = g.c, g.start_panel = g.c_panel) {
        g.depth = min_of(step, whole.depth - k);
        g.a = whole.a + k * g.a_depth;
        g.b = whole.b + k * g.b_depth;
        if (whole.next_b) g.next_b = whole.next_b + k * kLine<T>;
        block(g, row, min_of(block_rows, whole.rows - row));
      }
    }
  }
};

template <class T>
void multiply(const Gemm<T>& gemm) {
  Tiles<Floating<T>>::multiply(gemm);
}

}  // namespace
}  // namespace seqext::cpu
