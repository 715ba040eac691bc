"""The numba.cuda schedules, the PTX behind the primitives, and the compiler that makes cubins of them."""
