"""Reading audio, lists and corpora."""

from prob_sparse_conformer.audio.reading import Source, read_audio, read_channels, read_sound
from prob_sparse_conformer.standalone.sound import Sound

__all__ = ["Sound", "Source", "read_audio", "read_channels", "read_sound"]
