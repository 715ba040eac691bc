"""The CPU schedules, and the compiler that makes object files of them."""
