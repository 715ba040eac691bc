"""`quantplan.functional`, function for function, through the ops that autograd and `torch.compile` can see."""

from functools import partial

from quantplan.core.moved import former_name

__getattr__ = partial(former_name, __name__)
