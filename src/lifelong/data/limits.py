"""Input size limits. Each is far above typical use, and larger input is rejected before training."""

MAX_CELL_LENGTH = 1_000_000  # characters
MAX_LINE_LENGTH = 16_000_000  # characters in a line of a CSV or JSON Lines file
MAX_COLUMN_COUNT = 10_000
MAX_LABEL_COUNT = 20_000
MAX_PIXEL_COUNT = 150_000_000
