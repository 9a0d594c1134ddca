"""Schedule rules for CPUs, to pass to `dlight.ApplyDefaultSchedule` in this order."""

from .rules.convolution import Convolution
from .rules.depthwise import DepthwiseConvolution
from .rules.fallback import Fallback
from .rules.matmul import Matmul
from .rules.reduction import Reduction

__all__ = ["Convolution", "Matmul", "DepthwiseConvolution", "Reduction", "Fallback"]  # noqa: RUF022
