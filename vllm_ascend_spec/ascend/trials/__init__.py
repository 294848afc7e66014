"""What a worker tries on its device before it loads the weights. `check` runs the same trials.

kernels.py compares each Triton kernel with its torch body, and gives up those that fail. forms.py
chooses between the two forms of each job in ops/forms.py. All ranks must come to the same result,
since each samples for itself, and two implementations may round differently.
"""

_LONGEST_CAUSE = 400  # characters kept from the end of an error's text


def cause_of(error: Exception) -> str:
    """Returns the error in one line. A compiler's text is long, and ends with what went wrong."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-_LONGEST_CAUSE:]}"
