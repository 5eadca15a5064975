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
    count, *head_lengths = head.entries(2)
    starts = *head.entries(1), *tail.entries(1)[1:]
    lengths = *head_lengths, *tail.entries(2)
    takes_whole_rows = all(start == 0 for start in starts) and all(n == -1 for n in lengths)
    if not isinstance(count, Value) or not takes_whole_rows:
        return None
    if not _is_one_more(call.context, tail.tensor(1), head.tensor(2)):
        return None
    rows = head[0]
    is_written = call.builder.arange(rows.size(0)).equals(count)
    result = rows.replaced(is_written.unsqueeze(*range(1, rows.rank)), call[1])
    result.refine(rows.shape)
    return result


def _is_one_more(context: Context, first: Tensor, second: Tensor) -> bool:
    """Whether the first vector starts with one more than the second does."""
    addition = context.maker(_first_element(context, first))
    if not addition or addition.kind != "ADD" or addition.activation != "NONE":
        return False
    if addition[1].array is None or addition.integers(1) != [1]:
        return False
    return _first_element(context, addition.tensor(0)) is _first_element(context, second)


def _first_element(context: Context, tensor: Tensor) -> Tensor:
    """The earliest tensor that starts with the same element."""
    while (maker := context.maker(tensor)) and maker.kind in _KEEPING_THE_FIRST_ELEMENT:
        if maker[0].dims is None or not all(maker[0].dims):
            break
        tensor = maker.tensor(0)
    return tensor
