#include "context.h"
#include "runtime.h"
#include "torchlass/core/status.h"

namespace torchlass::runtime {
namespace {

constinit std::optional<Card> stand_in;

std::vector<Card> present_cards() {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "counting devices");
  std::vector<Card> cards;
  for (int device = 0; device < count; ++device) {
    cards.push_back({device_attribute(cudaDevAttrComputeCapabilityMajor, device),
                     device_attribute(cudaDevAttrMultiProcessorCount, device),
                     device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device)});
  }
  return cards;
}

}  // namespace

Card card_of(int device) {
  static const std::vector<Card> present = present_cards();
  return stand_in.value_or(present.at(device));
}

void set_stand_in(std::optional<Card> card) { stand_in = card; }

}  // namespace torchlass::runtime
