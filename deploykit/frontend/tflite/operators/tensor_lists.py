"""Recognises how the converter writes a row of a TensorList, as in the loops of Keras 3.

It joins `rows[:i]`, the row and `rows[i + 1:]`. The sizes of those parts depend on `i`, though that
of the whole does not.
"""

from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Context
from deploykit.frontend.tflite.file import Tensor

_KEEPING_THE_FIRST_ELEMENT = ("CONCATENATION", "EXPAND_DIMS", "PACK", "RESHAPE")


def with_row_written(call: Call) -> Value | None:
    """The result of a CONCATENATION along the first axis, if that is all that it does."""
    if len(call.operands) != 3 or call[1].shape[:1] != (1,):
        return None
    head, tail = (call.context.maker(call.tensor(index)) for index in (0, 2))
    if not (head and tail and head.kind == tail.kind == "SLICE" and head[0] is tail[0]):
        return None
    starts = *head.entries(1), *tail.entries(1)[1:]
    lengths = *head.entries(2)[1:], *tail.entries(2)
    takes_whole_rows = all(start == 0 for start in starts) and all(n == -1 for n in lengths)
    counter = _counter(call.context, head.tensor(2), tail.tensor(1))
    if not takes_whole_rows or not counter:
        return None
    rows = head[0]
    is_written = call.builder.arange(rows.size(0)).cast(counter.dtype).equals(counter)
    return rows.replaced(is_written.unsqueeze(*range(1, rows.rank)), call[1])


def _counter(context: Context, lengths: Tensor, starts: Tensor) -> Value | None:
    """`i`, if the lengths begin with it and the starts with `i + 1`."""
    addition = context.maker(_first_element(context, starts))
    if not addition or addition.kind != "ADD" or addition.activation != "NONE":
        return None
    counter, step = addition.values
    if counter.dims not in ((), (1,)) or step.array is None or addition.integers(1) != [1]:
        return None
    is_same = _first_element(context, addition.tensor(0)) is _first_element(context, lengths)
    return counter if is_same else None


def _first_element(context: Context, tensor: Tensor) -> Tensor:
    """The earliest tensor that starts with the same element."""
    while (maker := context.maker(tensor)) and maker.kind in _KEEPING_THE_FIRST_ELEMENT:
        if maker[0].dims is None or not all(maker[0].dims):
            break
        tensor = maker.tensor(0)
    return tensor
