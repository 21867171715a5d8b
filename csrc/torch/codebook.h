// Checks the tensors of a weight in NF4 or FP4, and lowers them. See pass::Codebook.
#pragma once

#include <bit>

#include "row_pass.h"

namespace torchlass::binding {

// The fields of Python's CodebookWeight. Operators take those of all their weights in two lists.
class CodebookTensors {
 public:
  static constexpr size_t kTensors = 5, kSizes = 5;

  CodebookTensors(const c10::List<OptionalTensor>& tensors, at::IntArrayRef sizes, size_t index) {
    TORCH_CHECK(tensors.size() >= (index + 1) * kTensors && sizes.size() >= (index + 1) * kSizes,
                "torchlass: each weight of a codebook needs five tensors and five sizes");
    size_t at = index * kTensors;
    for (at::Tensor* tensor : {&codes, &scales_, &outer_scales_, &scale_table_, &scale_offset_})
      *tensor = or_undefined(tensors[at++]);
    at = index * kSizes;
    for (int64_t* size : {&table, &block_, &depth, &first_row_, &rows}) *size = sizes[at++];
    check();
  }

  // It keeps the copies that a kernel needs.
  pass::Codebook lower() {
    if (!is_dense_and_aligned(codes)) codes = codes.clone(at::MemoryFormat::Contiguous);
    const auto address = [](at::Tensor& tensor) {
      return tensor.defined() ? const_cast<void*>((tensor = tensor.contiguous()).const_data_ptr())
                              : nullptr;
    };
    return {pass::Codebook::Table(table),
            std::countr_zero(uint64_t(block_)),
            static_cast<const uint8_t*>(codes.const_data_ptr()),
            first_row_ * depth,
            address(scales_),
            static_cast<const float*>(address(outer_scales_)),
            static_cast<const float*>(address(scale_table_)),
            {address(scale_offset_), type_of(scale_offset_.defined() ? scale_offset_ : scales_)}};
  }

  at::Tensor codes;
  int64_t table, depth, rows;

 private:
  void check() const {
    TORCH_CHECK((table == pass::Codebook::kFp4 || table == pass::Codebook::kNf4) && block_ >= 32 &&
                    std::has_single_bit(uint64_t(block_)) && first_row_ >= 0 && rows >= 0 &&
                    depth >= 0,
                "torchlass: there is no kernel for table ", table, " in blocks of ", block_);
    const int64_t end = int64_t{checked_extent(first_row_ + rows)} * checked_extent(depth);
    TORCH_CHECK(codes.defined() && codes.sym_numel() * 2 * int64_t(codes.element_size()) >= end,
                "torchlass: a weight of ", end, " values has too few codes");
    const auto expect = [&](const char* name, const at::Tensor& tensor, int64_t count,
                            OptionalDType dtype) {
      TORCH_CHECK(tensor.defined() && tensor.sym_numel() >= count, "torchlass: ", name,
                  " must have ", count, " elements");
      check_same_device(name, tensor, codes);
      dtype ? check_dtype(name, tensor, *dtype) : check_kernel_dtype(tensor);
    };
    const int64_t blocks = ceil_div(end, block_);
    expect("the scales", scales_, blocks, outer_scales_.defined() ? at::kByte : at::kFloat);
    if (!outer_scales_.defined()) return;
    expect("the outer scales", outer_scales_,
           ceil_div<int64_t>(blocks, pass::Codebook::kScalesInBlock), at::kFloat);
    expect("the scales' table", scale_table_, 256, at::kFloat);
    expect("the scales' offset", scale_offset_, 1, std::nullopt);
  }

  at::Tensor scales_, outer_scales_, scale_table_, scale_offset_;
  int64_t block_, first_row_;
};

}  // namespace torchlass::binding
