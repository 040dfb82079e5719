"""Sizes past which input is refused at once. docs/data.md lists them."""

MAX_IMAGE_PIXELS = 100_000_000
MAX_FRAME_BYTES = 256 * 2**20  # of a file that `serve` or `watch` takes
MAX_TABLE_BYTES = 256 * 2**20
MAX_INPUT_SIDE = 4096
MAX_SITES = 10_000
MAX_BANK_ROWS = 2_000_000
MAX_IMAGES_PER_SITE = 10_000_000
# Features are of order 1 to 1,000. Below this bound their squared distances cannot overflow float32.
MAX_FEATURE_VALUE = 1e12
