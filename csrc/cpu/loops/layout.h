// Batch rows in the lanes: for layers so narrow that their units would leave most lanes empty, and
// for single steps, which would not repay packing the weights.
//
// kLine rows then share one line of a scratch matrix, with feature j of row i at j * kLine + i. To
// the elementwise code that is a single row with kLine times the features, so only moving values in
// and out, and the products, differ from the ordinary layout.
#pragma once

#include "cpu/arena.h"
#include "cpu/matmul/pack.h"

namespace seqext::cpu {
namespace {

// Calls whole(count) for the features that are transposed in full squares, and piece(feature,
// lanes) for each piece of a short remainder, which takes a fraction of the shuffles.
template <class T, class WholeBody, class PieceBody>
SEQEXT_INLINE void each_square(int64_t rows, int64_t columns, WholeBody whole, PieceBody piece) {
  const int64_t tail = columns % kLanes<T>;
  const int64_t squared = rows >= kLanes<T> && 4 * tail <= 3 * kLanes<T> ? columns - tail : columns;
  whole(squared);
  int64_t j = squared;
  for (; j + kPiece<T> <= columns; j += kPiece<T>) piece(j, FullMask{});
  if (j < columns) piece(j, TailMask{int(columns - j)});
}

template <class T>
void rows_to_lanes(Matrix<T> to, Matrix<T> from, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; r += kLanes<T>) {
    T* const line = to[r / kLine<T>] + r % kLine<T>;
    const T* const first = from[r];
    each_square<T>(
        rows - r, columns,
        [&](int64_t count) SEQEXT_LAMBDA {
          transpose_strip<T>(line, kLine<T>, first, from.stride, rows - r, count, FullMask{});
        },
        [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
          Vec<T> square[kPiece<T>];
          SEQEXT_UNROLL
          for (int i = 0; i < kPiece<T>; ++i)
            square[i] = load_pieces(first + i * from.stride + j, kPiece<T> * from.stride, lanes);
          transpose<kPiece<T>>(square);
          SEQEXT_UNROLL
          for (int i = 0; i < kPiece<T>; ++i)
            if (j + i < columns) store(line + (j + i) * kLine<T>, square[i]);
        });
  }
}

template <class T>
void lanes_to_rows(Matrix<T> to, Matrix<T> from, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; r += kLanes<T>) {
    const T* const line = from[r / kLine<T>] + r % kLine<T>;
    T* const first = to[r];
    each_square<T>(
        rows - r, columns,
        [&](int64_t count) SEQEXT_LAMBDA {
          each_vector<T>(count, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
            const int features = std::is_same_v<decltype(lanes), FullMask> ? kLanes<T> : count - j;
            transpose_strip<T>(first + j, to.stride, line + j * kLine<T>, kLine<T>, features,
                               min_of(rows - r, kLanes<T>), lanes);
          });
        },
        [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
          Vec<T> square[kPiece<T>];
          SEQEXT_UNROLL
          for (int i = 0; i < kPiece<T>; ++i)
            square[i] = load(line + min_of(j + i, columns - 1) * kLine<T>);
          transpose<kPiece<T>>(square);
          SEQEXT_UNROLL
          for (int i = 0; i < kPiece<T>; ++i)
            store_pieces(first + i * to.stride + j, kPiece<T> * to.stride, square[i], lanes);
        });
  }
}

// How a worker's scratch holds a block: a row to a line, or kLine rows to a line.
template <class T>
class Layout {
 public:
  Layout(const Job& job, Arena& arena)
      : in_lanes_(job.plan.rows_in_lanes()),
        ragged_(in_lanes_ && job.layer.batch.offsets),
        staging_(arena.matrix_if<T>(in_lanes_, job.plan.block_rows,
                                    job.layer.shape.input + job.layer.shape.hidden)),
        held_(arena.matrix_if<T>(ragged_, job.layer.shape.states * job.layer.shape.hidden,
                                 kLine<T>)) {}

  bool in_lanes() const { return in_lanes_; }
  int64_t scratch_rows(int64_t rows) const { return in_lanes_ ? divide_up(rows, kLine<T>) : rows; }
  int64_t scratch_columns(int64_t features) const {
    return in_lanes_ ? features * kLine<T> : features;
  }

  void read(Matrix<T> to, const Rows& from, int64_t rows, int64_t features) const {
    if (!in_lanes_ || !from.data)
      return read_rows(to, from, scratch_rows(rows), scratch_columns(features));
    const Matrix<T> direct = from.in_place<T>();
    if (!direct) read_rows(staging_, from, rows, features);
    rows_to_lanes(to, direct ? direct : staging_, rows, features);
  }

  void write(const Rows& to, Matrix<T> from, int64_t rows, int64_t features) const {
    if (!in_lanes_ || !to.data) return write_rows(to, from, rows, features);
    const Matrix<T> direct = to.in_place<T>();
    lanes_to_rows(direct ? direct : staging_, from, rows, features);
    if (!direct) write_rows(to, staging_, rows, features);
  }

  // Reads `count` values of a parameter as one line, which serves every row.
  void read_line(T* to, void* parameter, Dtype dtype, int64_t first, int64_t count) const {
    Rows values(parameter, dtype, first, 1);
    if (!in_lanes_) return read_rows(Matrix<T>{to}, values, 1, count);
    values.column = 0;
    read_rows(Matrix<T>{to, kLine<T>}, values, count, kLine<T>);
  }

  void zero_row(Matrix<T> block, int64_t row, int64_t features) const {
    if (!in_lanes_) return zero_rows(block.from(row), 1, features);
    T* first = block[row / kLine<T>] + row % kLine<T>;
    for (int64_t j = 0; j < features; ++j) first[j * kLine<T>] = 0;
  }

  // Runs a step on `rows` rows, leaving the states of others that share their last line untouched.
  template <class Step>
  void sparing_idle_rows(const Matrix<T>* states, const LayerConfig& shape, int64_t rows,
                         Step step) const {
    const int64_t used = ragged_ ? rows % kLine<T> : 0;
    const auto move = [&](bool back) {
      for (int s = 0; used && s < shape.states; ++s) {
        const Matrix<T> idle{states[s][rows / kLine<T>] + used, kLine<T>};
        const Matrix<T> held = held_.from(s * shape.hidden);
        copy_rows(back ? idle : held, back ? held : idle, shape.hidden, kLine<T> - used);
      }
    };
    move(false), step(), move(true);
  }

  // Saved activations have no room for idle lanes, so a last line of fewer rows is stored narrower.
  // This copies a step's activations from that form into whole lines, or back.
  static void convert_activations(T* stored, Matrix<T> whole, int64_t rows, int64_t size,
                                  bool store) {
    for (int64_t r = 0; r < rows; r += kLine<T>) {
      const int64_t width = min_of(rows - r, kLine<T>);
      const Matrix<T> narrow{stored + r * size, width}, wide{whole[r / kLine<T>], kLine<T>};
      copy_rows(store ? narrow : wide, store ? wide : narrow, size, width);
    }
  }

 private:
  const bool in_lanes_, ragged_;
  const Matrix<T> staging_, held_;
};

}  // namespace
}  // namespace seqext::cpu
