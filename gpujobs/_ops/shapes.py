"""Shape arithmetic that several rules share."""

from gpujobs._dtypes import Shape
from gpujobs._errors import InvalidJob


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. The shapes are those of a step's inputs, in order."""
    result = shapes[0]
    for position, shape in enumerate(shapes):
        if shape == result:
            continue
        rank = max(len(result), len(shape))
        pairs = list(zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape, strict=True))
        for ours, theirs in pairs:
            if ours != theirs and 1 not in (ours, theirs):
                raise InvalidJob(
                    f"shape {shape} does not broadcast with {result}: the sizes {theirs} and {ours} differ, "
                    "and neither is 1",
                    field=f"inputs[{position}]",
                )
        result = tuple(theirs if ours == 1 else ours for ours, theirs in pairs)
    return result
