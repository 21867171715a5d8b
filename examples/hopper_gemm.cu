// A whole GEMM for Hopper, to read from top to bottom: D = A * transpose(B), in bfloat16.
// A is M x K, B is N x K and D is M x N, and each lies row after row.
//
//   include=$(python -c "import torchlass; print(torchlass.get_include())")
//   nvcc -std=c++20 -O2 -gencode=arch=compute_90a,code=sm_90a -I "$include" hopper_gemm.cu
//   ./a.out 4096 4096 4096
//
// Each SM runs one block, which computes tile after tile of D, in steps along K. Its warps have two
// roles. The producer has TMA, the copy engine, load each step's slices of A and B into a ring of
// stages in shared memory. The consumers multiply them with wgmma, and keep the sums in registers.
// So later steps are loading while this one is multiplied.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "torchlass/arch/thread.h"
#include "torchlass/arch/tma.h"
#include "torchlass/arch/wgmma.h"
#include "torchlass/tile/shared_tile.h"
#include "torchlass/tile/tensor_map.h"
#include "torchlass/warp/descriptor.h"

using namespace torchlass;

// A larger tile loads less for each product. The sums of this one take half of an SM's registers.
constexpr int kTileM = 128, kTileN = 256, kTileK = 64, kStages = 4;
// Four warps, a warpgroup, issue one wgmma together. It makes 16 rows for each, from 16 of K.
using Wgmma = arch::Wgmma<bfloat16, kTileN>;
constexpr int kWarpRows = 16, kWgmmaK = 16, kSums = kWarpRows * kTileN / kWarpSize;
constexpr int kConsumerWarps = kTileM / kWarpRows, kThreads = (kConsumerWarps + 1) * kWarpSize;

// These layouts are swizzled: each row's chunks of 16 bytes are permuted, so that a column of them
// lies in different banks. TMA and wgmma both take the pattern from the type.
using TileA = tile::OperandTile<bfloat16, kTileM, kTileK, Major::kK>;
using TileB = tile::OperandTile<bfloat16, kTileN, kTileK, Major::kK>;
using Subtile = tile::SharedTile<bfloat16, kWarpRows, 64>;

struct Shared {
  char a[kStages][TileA::kBytes], b[kStages][TileB::kBytes];
  char d[kConsumerWarps][2][Subtile::kBytes];
  // A stage is full once its bytes have landed, and empty once every consumer warp has read it.
  arch::Mbarrier full[kStages], empty[kStages];
};

// A tensor map tells TMA a matrix's place, its size, and the box that one copy moves. Loads past an
// edge give zeros and stores past it are dropped, so the kernel has no code for edges.
struct Params {
  CUtensorMap a, b, d;
  int tiles_m, tiles_n, steps;
};

// Tiles are numbered down each column of a band of rows. Those that run at the same time then form
// a rough square, and find each other's rows of A and B in L2.
__device__ Coord tile_origin(const Params& params, int tile) {
  constexpr int kBand = 16;
  const int top = tile / (kBand * params.tiles_n) * kBand, in_band = tile - top * params.tiles_n;
  const int height = min(kBand, params.tiles_m - top);
  return {(top + in_band % height) * kTileM, in_band / height * kTileN};
}

// Both roles count their steps through all tiles. A barrier completes once on each lap of the ring,
// and a waiter names the lap by its parity.
__device__ int stage_of(unsigned count) { return count % kStages; }
__device__ int parity_of(unsigned count) { return count / kStages % 2; }

// One thread is enough, since a copy is one instruction. It runs ahead as far as the ring allows,
// so the next tile loads while the consumers store this one.
__device__ void produce(const Params& params, Shared& shared) {
  constexpr auto kHint = arch::CacheHint::kNormal;
  unsigned count = 0;
  for (int tile = blockIdx.x; tile < params.tiles_m * params.tiles_n; tile += gridDim.x) {
    const Coord origin = tile_origin(params, tile);
    for (int step = 0; step < params.steps; ++step, ++count) {
      const int stage = stage_of(count), k = step * kTileK;
      // Waits for the previous lap's readers. On the first lap, that passes at once.
      shared.empty[stage].wait(parity_of(count) ^ 1);
      arch::Mbarrier& full = shared.full[stage];
      full.arrive_expecting(TileA::kBytes + TileB::kBytes);
      arch::tma_load(shared.a[stage], params.a, /*batch=*/0, {origin.row, k}, full, kHint);
      arch::tma_load(shared.b[stage], params.b, /*batch=*/0, {origin.col, k}, full, kHint);
    }
  }
}

// The main loop: one tile's sums. wgmma reads shared memory by itself, at the place that a
// descriptor gives, and runs in the background.
__device__ void multiply(float* sums, Shared& shared, int warp, int steps, unsigned& count) {
  const int group_row = warp / arch::kWarpgroupWarps * arch::kWarpgroupWarps * kWarpRows;
  const auto release_previous_stage = [&] {
    if (arch::elect_one()) shared.empty[stage_of(count - 1)].arrive();
  };
  TORCHLASS_NO_UNROLL
  for (int step = 0; step < steps; ++step, ++count) {
    const int stage = stage_of(count);
    const warp::Descriptor<TileA> a(arch::shared_address(shared.a[stage]));
    const warp::Descriptor<TileB> b(arch::shared_address(shared.b[stage]));
    shared.full[stage].wait(parity_of(count));
    arch::wgmma_fence();  // Orders this warp's own use of the sums before wgmma's.
    TORCHLASS_UNROLL
    for (int k = 0; k < kTileK; k += kWgmmaK) {
      const bool accumulate = step > 0 || k > 0;
      Wgmma::mma<TileA, TileB>(sums, a.at(group_row, k), b.at(0, k), accumulate);
    }
    arch::wgmma_commit();
    // Waits only for the previous step, so that the tensor cores always have work queued.
    arch::wgmma_wait<1>();
    if (step > 0) release_previous_stage();
  }
  arch::wgmma_wait<0>();
  arch::pin_registers<kSums>(sums);
  release_previous_stage();
}

// The epilogue: one warp's rows. A lane's sums are scattered pairs, which would make small stores,
// and the tensor cores are idle meanwhile. So the warp only puts them in order in shared memory,
// and TMA stores whole lines from there. With two buffers, one fills while the other leaves.
__device__ void store(const float* sums, const Params& params, Shared& shared, int warp, Coord at) {
  const int lane = arch::lane_index();
  TORCHLASS_UNROLL
  for (int first = 0; first < kTileN; first += Subtile::kCols) {
    char* const buffer = shared.d[warp][first / Subtile::kCols % 2];
    arch::tma_store_wait(1);  // The store before the last has read this buffer.
    __syncwarp();
    // Each run of eight sums is the lane's share of a 16x16 block, which one stmatrix writes.
    TORCHLASS_UNROLL
    for (int col = 0; col < Subtile::kCols; col += 16) {
      const float* run = sums + (first + col) / 16 * 8;
      uint32_t pairs[4];
      for (int i = 0; i < 4; ++i) pairs[i] = Numeric<bfloat16>::pack(run[2 * i], run[2 * i + 1]);
      char* const row = buffer + Subtile::offset({lane % 16, col + lane / 16 * 8});
      arch::stmatrix_if<4, /*kTranspose=*/false>(true, row, pairs);
    }
    arch::fence_async_proxy();  // Without it, TMA may not see these writes.
    __syncwarp();
    if (arch::elect_one()) {
      arch::tma_store(params.d, /*batch=*/0, at + Coord{0, first}, buffer);
      arch::tma_store_commit();
    }
  }
}

__device__ void consume(const Params& params, Shared& shared, int warp) {
  float sums[kSums] = {};
  unsigned count = 0;
  for (int tile = blockIdx.x; tile < params.tiles_m * params.tiles_n; tile += gridDim.x) {
    multiply(sums, shared, warp, params.steps, count);
    store(sums, params, shared, warp, tile_origin(params, tile) + Coord{warp * kWarpRows, 0});
  }
  arch::tma_store_wait(0);  // The block's shared memory must outlive its stores.
}

__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char memory[];  // The swizzle repeats every 1,024 bytes.
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    for (arch::Mbarrier& full : shared.full) full.init(1);
    for (arch::Mbarrier& empty : shared.empty) empty.init(kConsumerWarps);
    arch::Mbarrier::fence_init();
  }
  __syncthreads();
  if (const int warp = arch::warp_index(); warp < kConsumerWarps) {
    consume(params, shared, warp);
  } else if (arch::elect_one()) {
    produce(params, shared);
  }
}

void check_sizes(int m, int n, int k) {
  require(m > 0 && n > 0 && k > 0, "M, N and K must be positive");
  require(n % 8 == 0 && k % 8 == 0, "N and K must be multiples of 8: TMA aligns rows to 16 bytes");
}

void hopper_gemm(const bfloat16* a, const bfloat16* b, bfloat16* d, int m, int n, int k,
                 cudaStream_t stream = nullptr) {
  check_sizes(m, n, k);
  int device = 0, sms = 0;
  check_cuda(cudaGetDevice(&device), "finding the device");
  check_cuda(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device), "counting SMs");
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
      "loading the kernel, which needs a Hopper GPU,");
  const auto view = [](const bfloat16* data, int rows, int cols) {
    return TensorView<const bfloat16>{{data, {.row = cols, .col = 1}}, {rows, cols}};
  };
  const Params params{tile::make_tensor_map<TileA>(view(a, m, k), kTileM),
                      tile::make_tensor_map<TileB>(view(b, n, k), kTileN),
                      tile::make_tensor_map<Subtile>(view(d, m, n), kWarpRows),
                      ceil_div(m, kTileM),
                      ceil_div(n, kTileN),
                      ceil_div(k, kTileK)};
  kernel<<<min(sms, params.tiles_m * params.tiles_n), kThreads, sizeof(Shared), stream>>>(params);
  check_cuda(cudaGetLastError(), "the launch");
}

// The rest checks and times it. Small integers have exact sums in any order. Rows repeat with a
// prime period, so the host needs few products to know every output, yet a misplaced tile shows.
constexpr int kPeriod = 61;

std::vector<bfloat16> small_integers(size_t rows, size_t cols, int seed) {
  std::minstd_rand random(seed);
  std::vector<bfloat16> x(rows * cols);
  for (size_t i = 0, period = kPeriod * cols; i < x.size(); ++i)
    x[i] = i < period ? bfloat16(int(random() % 9) - 4) : x[i - period];
  return x;
}

bfloat16* to_device(const std::vector<bfloat16>& x) {
  bfloat16* copy = nullptr;
  check_cuda(cudaMalloc(&copy, x.size() * sizeof(bfloat16)), "allocating a matrix");
  check_cuda(cudaMemcpy(copy, x.data(), x.size() * sizeof(bfloat16), cudaMemcpyDefault), "a copy");
  return copy;
}

int main(int argc, char** argv) try {
  require(argc == 4, "give the sizes M, N and K");
  const int m = std::atoi(argv[1]), n = std::atoi(argv[2]), k = std::atoi(argv[3]);
  check_sizes(m, n, k);
  const auto a = small_integers(m, k, 1), b = small_integers(n, k, 2);
  std::vector<bfloat16> d(size_t(m) * n, bfloat16(NAN));
  bfloat16 *gpu_a = to_device(a), *gpu_b = to_device(b), *gpu_d = to_device(d);

  constexpr int kRuns = 20;
  cudaEvent_t start, end;
  for (cudaEvent_t* event : {&start, &end}) check_cuda(cudaEventCreate(event), "making an event");
  for (int run = -kRuns; run < kRuns; ++run) {  // The first half warms up.
    if (run == 0) cudaEventRecord(start);
    hopper_gemm(gpu_a, gpu_b, gpu_d, m, n, k);
  }
  cudaEventRecord(end);
  check_cuda(cudaMemcpy(d.data(), gpu_d, d.size() * sizeof(bfloat16), cudaMemcpyDefault), "a GEMM");
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, start, end), "timing");

  float exact[kPeriod][kPeriod] = {};
  for (size_t row = 0; row < min(m, kPeriod); ++row) {
    for (size_t col = 0; col < min(n, kPeriod); ++col) {
      for (int i = 0; i < k; ++i) exact[row][col] += float(a[row * k + i]) * float(b[col * k + i]);
    }
  }
  size_t wrong = 0;
  for (size_t i = 0; i < d.size(); ++i)
    wrong += float(d[i]) != float(bfloat16(exact[i / n % kPeriod][i % n % kPeriod]));
  std::printf("%zu of %zu outputs are wrong. A GEMM takes %.1f us.\n", wrong, d.size(),
              1000 * milliseconds / kRuns);
  return wrong > 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
