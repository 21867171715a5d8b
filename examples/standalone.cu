// torchlass's templates with no Python and no torch: a GEMM with a functor of its own.
//
//   include=$(python -c "import torchlass; print(torchlass.get_include())")
//   nvcc -std=c++20 -arch=sm_80 -I "$include" standalone.cu -o standalone && ./standalone
#include <cstdio>

#include "torchlass/epilogue/functors.h"
#include "torchlass/gemm/portable.h"
#include "torchlass/reference/gemm.h"

using namespace torchlass;

// `element` gets the sum and a value of each load, and returns a value for each store.
struct Clamp : epilogue::Elementwise<Clamp> {
  static TORCHLASS_HOST_DEVICE epilogue::Values<1> element(const epilogue::Scalars& scalars,
                                                           float sum) {
    const float limit = scalars.user[0];
    return {fminf(fmaxf(sum, -limit), limit)};
  }
};

struct Config {
  using ElementA = float16;
  using ElementB = float16;
  // The functor, its loads and its stores. FloatOp would be a second Op, for float32 outputs.
  using Op = epilogue::Op<Clamp, List<>, List<float16>>;
  using FloatOp = void;
  using Tile = Shape<128, 128, 32>;
  using Warps = Shape<2, 2, 1>;
  static constexpr int kSegmentsK = 1, kStages = 4, kSubtileCols = 16;
  static constexpr Major kMajorA = Major::kK, kMajorB = Major::kK;
  static constexpr bool kAligned = true;
};

// Memory that the host and the GPU can both use.
TensorView<float16> new_matrix(int rows, int cols) {
  float16* data = nullptr;
  check_cuda(cudaMallocHost(&data, sizeof(float16) * rows * cols), "allocating a matrix");
  return {{data, {0, cols, 1}}, {rows, cols}};
}

int main() {
  constexpr int kM = 200, kN = 136, kK = 72;
  const auto a = new_matrix(kM, kK), b = new_matrix(kN, kK);
  const auto actual = new_matrix(kM, kN), expected = new_matrix(kM, kN);
  reference::tensor_fill(a, [](int, Coord at) { return (at.row * at.col) % 5 - 2; });
  reference::tensor_fill(b, [](int, Coord at) { return (at.row + at.col) % 7 - 3; });

  gemm::Arguments args{{a.as<const void>()}, {b.as<const void>()}, {.extent = {kM, kN}}};
  args.epilogue.scalars.user[0] = 10;
  args.epilogue.outputs[0] = expected.ref.as<void>();
  reference::gemm<Config::Op, float16>(args);

  args.epilogue.outputs[0] = actual.ref.as<void>();
  const gemm::Kernel kernel = gemm::portable_kernel<Config>("clamp");
  kernel.launch(args, {}, kernel.prepare(1), nullptr);
  check_cuda(cudaDeviceSynchronize(), "the GEMM");

  const bool equal = reference::tensor_equals(actual, expected);
  std::puts(equal ? "The GPU and the host agree." : "The GPU and the host differ.");
  return !equal;
}
