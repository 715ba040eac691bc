"""Recognising, in a fraction of the time, a call on torch tensors that is just like one already checked.

Reading a tensor's shape, dtype, device and strides from Python takes most of a microsecond, so checking four tensors
takes as long as launching the kernel. torch has a native comparison of all these, which its compiler uses for the same
purpose. Nothing is decided here: whatever is not recognised goes through the full check.
"""

import sys
from collections.abc import Callable, Sequence
from functools import reduce
from operator import itemgetter, or_
from typing import Any, TypeAlias

from quantplan.frameworks import is_torch_tensor
from quantplan.scalars import is_number

Shortcut: TypeAlias = Callable[[tuple[Any, ...]], tuple[list[int], int] | None]


def learn(
    values: Sequence[Any], checked: list[int], readers: Sequence[Callable[[Any], int]], gpu: int | None
) -> Shortcut | None:
    """A function from arguments of the same types as these sound ones to their words and torch's current stream.

    `checked` has the words of `values`. `readers` has one function for each operand, to take it as a number.
    Overlaps are left to the caller.
    """
    tensors = [position for position in range(len(readers)) if is_torch_tensor(values[position])]
    numbers = [position for position in range(len(readers)) if is_number(values[position])]
    if len(tensors) < 2 or len(tensors) + len(numbers) < sum(value is not None for value in values):
        return None
    torch = sys.modules["torch"]
    guard_type, data_ptr = torch._C._dynamo.guards.TensorGuards, torch.Tensor.data_ptr
    guards = [guard_type(values[i], dynamic_dims_sizes=None, dynamic_dims_strides=None) for i in tensors]
    pick, same_form = itemgetter(*tensors), guard_type.check
    address_mask = max(values[position].element_size() for position in tensors) - 1
    number_words = [(len(readers) + position, position, readers[position]) for position in numbers]
    others = (len(readers) + position for position in range(len(readers)) if position not in numbers)
    fixed = [(word, checked[word]) for word in others if checked[word]]  # row gaps, and stand-ins for what is absent
    arrange = itemgetter(*(tensors.index(word) if word in tensors else -1 for word in range(2 * len(readers) + 2)))
    current_stream = (lambda _: 0) if gpu is None else torch._C._cuda_getCurrentRawStream

    def shortcut(values: tuple[Any, ...]) -> tuple[list[int], int] | None:
        arrays = pick(values)
        if not all(map(same_form, guards, arrays)):
            return None
        addresses = [*map(data_ptr, arrays)]
        if 0 in addresses or reduce(or_, addresses) & address_mask:
            return None
        addresses.append(0)
        words = [*arrange(addresses)]
        for word, position, read in number_words:
            words[word] = read(values[position])
        for word, value in fixed:
            words[word] = value
        return words, current_stream(gpu)

    return shortcut
