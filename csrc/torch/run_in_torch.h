// Runs a GEMM of any family that has a finisher with torch's products, where those are quicker than
// a kernel's.
#pragma once

#include "gemm_call.h"

namespace torchlass::binding {

// `args` is one segment of `call`. All rows are computed, however few `leading_rows` asks for.
void run_in_torch(const GemmCall& call, const gemm::Arguments& args,
                  const pass::Finisher& finisher);

}  // namespace torchlass::binding
