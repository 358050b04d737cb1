"""FunASR's kind of model directory, and the parts of ours that such a directory may name."""
