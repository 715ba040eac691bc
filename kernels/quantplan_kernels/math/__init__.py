"""The elementary functions on `Lanes`, as polynomials and bit tricks that both back ends share.

No library is called, so they vectorise on the CPU. How hard they work depends on the precision that is asked of them
(`precision.good_to`): for a 16-bit result the polynomials are shorter, and the GPU uses its approximate instructions.
Each keeps NaN and gives its limit at an infinity, unless its docstring narrows the domain.
"""
