"""The typing rule of the ops in the elementwise table."""

from gpujobs._dtypes import Operand, promote
from gpujobs._elementwise import ELEMENTWISE
from gpujobs._graph import Type
from gpujobs._ops.shapes import broadcast
from gpujobs._ops.table import Typing, declare


def _binary(x1: Operand, x2: Operand) -> Typing:
    dtype = promote((x1, x2))
    return Typing((Type(dtype, broadcast(x1.shape, x2.shape)),), (dtype, dtype))


for _name, _entry in ELEMENTWISE.items():
    declare(_name, f"{_entry.summary}, elementwise, with broadcasting.", _binary)
