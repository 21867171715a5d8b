// Which rows of the output a tile may write.
#pragma once

#include "torchlass/core/shape.h"

namespace torchlass::epilogue {

// Where the staged driver's rings find a tile.
struct TilePlace {
  int batch;
  Coord origin;
};

// All of them.
struct WholeOutput {
  static constexpr int kRows = 0;

  static TORCHLASS_HOST_DEVICE TilePlace place(int batch, Coord origin) { return {batch, origin}; }
  static TORCHLASS_HOST_DEVICE bool holds(int, int) { return true; }
  // Which of its rows a row vector reads.
  static TORCHLASS_HOST_DEVICE int vector_plane(int) { return 0; }
};

}  // namespace torchlass::epilogue
