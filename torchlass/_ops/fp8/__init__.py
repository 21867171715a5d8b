"""FP8: the scaled GEMM, training, and the layers of FP8 checkpoints."""
