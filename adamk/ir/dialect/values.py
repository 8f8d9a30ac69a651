"""The types of the dialect's values, and how a verifier refuses one."""

from xdsl.dialects.builtin import DYNAMIC_INDEX, TensorType, bf16, f16
from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import VerifyException

from adamk.spec import DType

ELEMENT_TYPES: dict[DType, Attribute] = {"fp16": f16, "bf16": bf16}


def row_type(width: int, dtype: DType) -> TensorType:
    return TensorType(ELEMENT_TYPES[dtype], [DYNAMIC_INDEX, width])


def shape_of(value: SSAValue) -> tuple[int, ...]:
    assert isinstance(value.type, TensorType)
    return value.type.get_shape()


def width_of(value: SSAValue) -> int:
    shape = shape_of(value)
    require(len(shape) == 2 and shape[0] == DYNAMIC_INDEX and shape[1] > 0, f"{value.type} is not tensor<?xWIDTH>")
    return shape[1]


def require(condition: bool, message: str) -> None:
    if not condition:
        raise VerifyException(message)
