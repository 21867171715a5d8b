// torchlass's templates with no Python and no torch: a GEMM with a functor of its own.
//
//   include=$(python -c "import torchlass; print(torchlass.get_include())")
//   nvcc -std=c++20 -arch=sm_80 -I "$include" standalone.cu -o standalone && ./standalone
#include <cstdio>
#include <vector>

#include "torchlass/gemm/portable.h"
#include "torchlass/reference/gemm.h"

using namespace torchlass;

// One accumulator in, and one output.
struct Clamp : epilogue::Arity<1, 0, 0, 0, 1> {
  template <class Body>
  static TORCHLASS_HOST_DEVICE void specialise(const Params& params, Body body) {
    const float limit = params.user[0];
    body([=](const Inputs& in) -> Outputs {
      return {fminf(fmaxf(in.accumulator[0], -limit), limit)};
    });
  }
};

struct Config {
  using Element = float16;
  using OutputOp = Clamp;
  using Tile = Shape<128, 128, 32>;
  using Warps = Shape<2, 2, 1>;
  static constexpr int kProducts = 1, kStages = 4;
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
  reference::gemm<Clamp, float16, float16>(args);

  args.epilogue.outputs[0] = actual.ref.as<void>();
  const gemm::Kernel kernel = gemm::portable_kernel<Config>("clamp");
  kernel.launch(args, {}, kernel.prepare(1), nullptr);
  check_cuda(cudaDeviceSynchronize(), "the GEMM");

  const bool equal = reference::tensor_equals(actual, expected);
  std::puts(equal ? "The GPU and the host agree." : "The GPU and the host differ.");
  return !equal;
}
