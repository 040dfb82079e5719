"""Sizes past which input is refused at once. docs/data.md lists them."""

MAX_IMAGE_PIXELS = 100_000_000
MAX_IMAGE_BYTES = 2**30
MAX_FRAME_BYTES = 256 * 2**20  # of a file that `serve` or `watch` takes
MAX_PIECES_OF_AN_IMAGE = 1000  # a JPEG's scans, or a TIFF's previews
MAX_DEFECTS_IN_AN_IMAGE = 100_000

MAX_TABLE_BYTES = 256 * 2**20  # of a manifest or a JSON file
MAX_TABLE_VALUES = 10_000_000
MAX_TABLE_ROWS = 1_000_000
MAX_SETTINGS_BYTES = 2**20  # of a config
MAX_SETTINGS_VALUES = 200_000

MAX_INPUT_SIDE = 4096
MAX_SITES = 10_000
MAX_BANK_ROWS = 2_000_000
MAX_IMAGES_PER_SITE = 10_000_000
MAX_ROUND_SECONDS = 12 * 3600  # Flower drops a message that is older

# Features are of order 1 to 1,000. Below this bound their squared distances cannot overflow float32.
MAX_FEATURE_VALUE = 1e12
