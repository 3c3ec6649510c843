"""Moved: see encoding, decoding and errors."""

from canter.files.decoding import Decoder as Decoder
from canter.files.encoding import Encoder as Encoder
from canter.files.errors import Unsaved as Unsaved
