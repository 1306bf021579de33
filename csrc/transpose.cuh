// Matrices that are transposed, and perhaps cast or blended, as they are copied.
//
// A block takes a square of one row of the table, and a thread transposes eight cells of eight
// elements in its registers. A warp's threads stand 4 by 8, so each access fills whole sectors.
#pragma once

#include "convert.cuh"

namespace pydist {

constexpr int kSide = 16 * kCell;  // The elements along a square's side.

// The row's planes are the source's columns, and its runs the source's rows.
template <class Op>
PYDIST_FN void transpose_thread(const Table& table, Op& op, int64_t square, int thread) {
  using Src = typename Op::Src;
  using Dst = typename Op::Dst;
  int64_t row = table.row_of(square);
  int64_t plane = table.field(row, Table::kPlane);
  int64_t rows = quotient(plane, table.field(row, Table::kRun));
  int64_t columns = quotient(table.field(row, Table::kSize), plane);

  // The row's squares are numbered down each column of squares in turn.
  int64_t squares_down = ceil_div(rows, kSide);
  square -= table.begin(row);
  int64_t square_column = quotient(square, squares_down);
  int warp = thread / kWarp, lane = thread % kWarp;
  int64_t top = (square - square_column * squares_down) * kSide + (warp % 2 * 8 + lane % 8) * kCell;
  int64_t left = square_column * kSide + (warp / 2 * 4 + lane / 8) * kCell;
  if (top >= rows || left >= columns) return;

  int64_t pitch = table.field(row, Table::kPitch);
  int64_t leap = table.field(row, Table::kLeap + 1);
  int64_t src = table.start(row, 0, left) + top * pitch;
  int64_t dst = table.start(row, 1, left) + top * int64_t(sizeof(Dst));
  int height = int(least(kCell, rows - top));
  int width = int(least(kCell, columns - left));
  bool is_aligned = (src | pitch) % least(kWord, Cell<Src>::kBytes) == 0 &&
                    (dst | leap) % least(kWord, Cell<Dst>::kBytes) == 0;
  if (!is_aligned || height < kCell || width < kCell) {
    PYDIST_ROLLED
    for (int index = 0; index < height * width; ++index) {
      int y = index % height, x = index / height;
      auto from = reinterpret_cast<const void*>(src + y * pitch + x * int64_t(sizeof(Src)));
      op.element(load<Src>(from), dst + x * leap + y * int64_t(sizeof(Dst)));
    }
    return;
  }
  Cell<Src> cells[kCell];
  PYDIST_UNROLL
  for (int y = 0; y < kCell; ++y) cells[y].read(src + y * pitch);
  PYDIST_UNROLL
  for (int x = 0; x < kCell; ++x) {
    Cell<Src> turned;
    Cell<Dst> old = {};
    op.fetch(old, dst + x * leap);
    PYDIST_UNROLL
    for (int y = 0; y < kCell; ++y) turned.put(y, cells[y][x]);
    op.cell(turned, old, dst + x * leap);
  }
}

}  // namespace pydist
