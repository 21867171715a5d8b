"""All that knows another library by name. Importing it registers them, and imports none of them."""

from .._convert.registry import LIBRARIES
from . import fsdp_integers  # noqa: F401
from .accelerate import Accelerate
from .bitsandbytes import Bitsandbytes
from .compressed_tensors.library import CompressedTensors
from .fsdp import Fsdp
from .liger import Liger
from .peft.experts import ExpertAdapters
from .peft.wrappers import Peft
from .quantizing import Quantization
from .transformers.expert_formats import TransformersExperts
from .transformers.library import Transformers

LIBRARIES += [
    Quantization(),
    CompressedTensors(),
    Bitsandbytes(),
    Transformers(),
    TransformersExperts(),
    Peft(),
    ExpertAdapters(),
    Accelerate(),
    Fsdp(),
    Liger(),
]
