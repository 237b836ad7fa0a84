"""The sizes at which the CPU's steps cut their work into blocks, or change their loops."""

# With fewer elements, waking a thread would take as long as the work.
FEWEST_FOR_THREADS = 1 << 18
# Elements above which it pays to compile a loop that suits the length of the rows.
WORTH_A_FORM = 1 << 14
# Blocks are few, as a thread takes the GIL between two of them. But they can't be huge, as Ctrl-C
# waits for a block to end.
SMALLEST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 1 << 19, 1 << 24
_USUAL_BLOCKS, _MOST_BLOCKS = 32, 4096
_MOST_ELEMENTS = 1 << 44  # hours of work. Only a broadcast view can be larger.
# How many vectors have their factors kept at once, for a gradient that sums over pairs.
MOST_FACTORS = 1 << 17
TILE_ELEMENTS, TILE_COLUMNS = 1 << 20, 2048  # of a matrix product
# A smaller or narrower matrix product is quicker in BLAS than in our loop.
FEWEST_PRODUCT_TERMS, FEWEST_PRODUCT_ROWS, FEWEST_PRODUCT_COLUMNS = 1 << 25, 48, 96
LONGEST_SEGMENT = 2048  # terms. A longer one is cut into pieces, for the threads to share.
NARROWEST_STRIP = 4096  # the fewest columns in a block, when a few long rows are cut


def is_worth_threads(elements: int) -> bool:
    return elements > FEWEST_FOR_THREADS


def count_blocks(elements: int, itemsize: int) -> int:
    if not is_worth_threads(elements):
        return 1
    if elements > _MOST_ELEMENTS:
        raise ValueError(
            f"The arrays are too large: they broadcast to {elements} elements, and a call on the "
            f"CPU takes at most {_MOST_ELEMENTS}."
        )
    size = elements * itemsize
    usual = min(max(size // SMALLEST_BLOCK_BYTES, 2), _USUAL_BLOCKS)
    return min(max(usual, size // _LARGEST_BLOCK_BYTES), _MOST_BLOCKS)


def even_cuts(size: int, count: int, step: int = 1) -> list[int]:
    """Where each of `count` even pieces starts, at a multiple of `step`, and then the end."""
    steps = -(-int(size) // step)
    return [0, *(steps * index // count * step for index in range(1, count)), int(size)]


def lanes_for(length: int, most: int) -> int:
    """The fewest lanes that hold a row of this length: a power of two from 4 up to `most`."""
    return min(max(1 << (length - 1).bit_length(), 4), most)
