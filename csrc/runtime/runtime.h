// The kernel library's interface. Nothing behind it depends on torch.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "torchlass/launch/arguments.h"
#include "torchlass/launch/attention.h"
#include "torchlass/launch/chosen_experts.h"
#include "torchlass/launch/finisher.h"
#include "torchlass/launch/logits.h"
#include "torchlass/launch/normed.h"
#include "torchlass/launch/placements.h"
#include "torchlass/launch/quantization.h"
#include "torchlass/launch/routing.h"
#include "torchlass/launch/rows.h"
#include "torchlass/launch/tokens.h"
#include "torchlass/launch/unpacked.h"

#pragma GCC visibility push(default)
namespace torchlass::runtime {

// In the order of Python's DTYPES.
enum class DType { kFloat16, kBFloat16, kFloat32, kTFloat32 };

// How the names of references and finishers end. TF32 shares float32's.
inline const char* suffix_of(DType dtype) {
  constexpr const char* kSuffixes[] = {"_float16", "_bfloat16", "_float32", "_float32"};
  return kSuffixes[int(dtype)];
}

struct Stream {
  int device;
  cudaStream_t handle;
};

// What a launch's shape depends on.
struct Card {
  // Of the compute capability.
  int major;
  int sms, sm_shared_bytes;

  // What each of that many blocks on one SM may have. The hardware keeps 1 KB for each.
  int shared_bytes(int blocks) const { return sm_shared_bytes / blocks - 1024; }
};

Card card_of(int device);
// Makes every device launch as that card would. Given none, each launches as itself again. No call
// may be under way.
void set_stand_in(std::optional<Card> card);

// A kernel that is ready on one device, with its run-time choices.
struct Plan {
  const gemm::Kernel* kernel;
  int resident_clusters;
  gemm::Schedule schedule;
  bool dynamic_tiles;
};

std::vector<std::string> kernel_names();

// The GPUs that the kernels were built for, such as "80,90,PTX".
std::string architectures();
bool has_hopper_kernels(int device);

// How many clusters of this kernel and size the device holds at once.
int resident_clusters(std::string_view kernel, int device, int cluster_size);

Plan make_plan(std::string_view kernel, int device, const gemm::Schedule& schedule,
               bool dynamic_tiles);

struct Reduction {
  bool of_rows, is_max;
};

// A kernel, and the passes that finish what it leaves in a workspace.
struct Launch {
  const Plan& plan;
  DType dtype;
  const gemm::Arguments& args;
  std::span<const Reduction> reductions;
};

size_t workspace_bytes(const Launch& launch);
void run(const Launch& launch, void* workspace, Stream stream);

// The same on the host.
void run_reference(std::string_view family, DType dtype, const gemm::Arguments& args);

const pass::Finisher& find_finisher(std::string_view family, DType dtype);

// Copies a float32 operand, MN by K, to K-major rows of `repacked_row_bytes`. Hopper only.
int64_t repacked_row_bytes(int depth, bool in_pieces);
void repack(const TensorView<const void>& from, void* to, bool in_pieces, Stream stream);

// All three arrays are contiguous.
void activation_gradient(DType dtype, const void* gradient, const void* pre, void* result,
                         int64_t count, epilogue::Activation activation, Stream stream);

// Copies 16-bit elements. The rows of `to` are aligned, and have room for whole 16-byte chunks.
void align(const TensorView<const void>& from, const TensorRef<void>& to, Stream stream);

// The passes of cross-entropy over stored logits. With no stream, the host runs the same code.
void logit_statistics(DType dtype, const pass::Logits& logits, float* statistics,
                      std::optional<Stream> stream);
void logit_gradient(DType dtype, const pass::Logits& logits, const pass::LogitGradient& gradient,
                    std::optional<Stream> stream);
// Each token's input times its target's row of the weight.
void target_products(DType dtype, const pass::TargetProducts& products,
                     std::optional<Stream> stream);
void run_tokens(const pass::TokenPass& pass, int tokens, std::optional<Stream> stream);

// Gives device memory that lasts for the launches of one call.
using Scratch = std::function<void*(size_t bytes)>;

// What a norm's pass does besides.
using NormFusion = std::variant<std::monostate, pass::Summand, pass::NormGate>;

// Norms, residuals, rotations and attention, of tensors that are not empty. With no stream, the
// host reference runs.
void normalize(const pass::Norm& norm, const NormFusion& fusion, std::optional<Stream> stream);
void normalize_backward(const pass::NormGradient& gradient, const NormFusion& fusion,
                        const Scratch& scratch, std::optional<Stream> stream);
void add_residual(const pass::Residual& residual, std::optional<Stream> stream);
void add_residual_backward(const pass::Residual& residual, const Scratch& scratch,
                           std::optional<Stream> stream);
void rotate(const pass::Rotation& rotation, std::optional<Stream> stream);
void rotate_backward(const pass::Rotation& rotation, const Scratch& scratch,
                     std::optional<Stream> stream);
void attend(const pass::CachedAttention& args, const Scratch& scratch,
            std::optional<Stream> stream);
void run_normed_layers(const gemm::NormedLayers& args, std::optional<Stream> stream);

// With no stream, the host runs the same code.
void add_rows(const pass::RowSum& sum, std::optional<Stream> stream);
void cast_tensors(const pass::Casts& casts, std::optional<Stream> stream);
void place_matrices(const pass::Placements& placements, std::optional<Stream> stream);

void unpack(DType dtype, const pass::Unpacked& work, std::optional<Stream> stream);
void decode_codebook(const pass::CodebookDecoding& work, std::optional<Stream> stream);

// Hopper only. With no stream, the host reference runs.
void quantize(const pass::Quantization& work, std::optional<Stream> stream);

// The passes around an expert layer's GEMMs. With no stream, the host reference runs.
void sort_choices(const pass::Sorting& sorting, std::optional<Stream> stream);
void combine_slots(const pass::Combination& sum, std::optional<Stream> stream);
void spread_tokens(const pass::Combination& sum, std::optional<Stream> stream);
void gate_rows(const pass::Gating& gating, std::optional<Stream> stream);
void zero_tail(const pass::Tail& tail, std::optional<Stream> stream);
void run_chosen_experts(const gemm::ChosenExperts& args, std::optional<Stream> stream);

}  // namespace torchlass::runtime
#pragma GCC visibility pop
