"""The types that the kernels take, by the names that configs, records and C++ use."""

HALVES = ("float16", "bfloat16")
# Both are float32 tensors. The second is for when torch's settings allow TF32.
FLOATS = FLOAT32, TFLOAT32 = ("float32", "tfloat32")
DTYPES = (*HALVES, *FLOATS)
_BYTES = {"float16": 2, "bfloat16": 2, FLOAT32: 4, TFLOAT32: 4, "int32_t": 4, "int64_t": 8}


def torch_dtype_name(dtype: str) -> str:
    return FLOAT32 if dtype == TFLOAT32 else dtype


def torch_precision(dtype: str) -> str:
    """The argument of `set_float32_matmul_precision` under which a GEMM has this dtype."""
    return "high" if dtype == TFLOAT32 else "highest"


def element_bytes(dtype: str) -> int:
    return _BYTES[dtype]
